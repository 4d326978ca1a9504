const js = require("@eslint/js");

const browser = "AbortSignal Option URLSearchParams addEventListener document fetch location setTimeout";

module.exports = [
  js.configs.recommended,
  { languageOptions: { globals: Object.fromEntries(browser.split(" ").map((name) => [name, "readonly"])) } },
];
