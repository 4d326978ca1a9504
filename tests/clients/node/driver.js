// Drives kafkajs with the commands of ../README.md.

const readline = require("node:readline");
const { CompressionTypes, Kafka, Partitioners } = require("kafkajs");

let producer;
let options;
let results = [];
// kafkajs has no queue of its own: each call is a request, and the next one waits for it.
let sending = Promise.resolve();

async function open(command) {
  await producer?.disconnect();
  options = command;
  const kafka = new Kafka({
    brokers: options.bootstrap.split(","),
    clientId: options.client_id ?? undefined,
    logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
  });
  producer = kafka.producer({
    idempotent: options.idempotent ?? undefined,
    createPartitioner: Partitioners.DefaultPartitioner,
  });
  await producer.connect();
}

async function send(records) {
  const topicMessages = records.map(({ topic, headers, ...message }) => ({
    topic,
    messages: [{ ...message, timestamp: String(message.timestamp), headers: Object.fromEntries(headers) }],
  }));
  try {
    const written = await producer.sendBatch({
      topicMessages,
      acks: options.acks ?? undefined,
      compression: options.codec === "gzip" ? CompressionTypes.GZIP : CompressionTypes.None,
    });
    // kafkajs reports one base offset for each partition, to which applications add an index.
    const next = new Map(written.map((batch) => [`${batch.topicName}/${batch.partition}`, BigInt(batch.baseOffset)]));
    for (const { topic, partition } of records) {
      const offset = next.get(`${topic}/${partition}`);
      next.set(`${topic}/${partition}`, offset === undefined ? undefined : offset + 1n);
      results.push([partition, Number(offset ?? -1)]);
    }
  } catch (error) {
    results = results.concat(records.map(() => String(error)));
  }
}

async function run(command) {
  switch (command.op) {
    case "open":
      await open(command);
      return {};
    case "send":
      sending = sending.then(() => send(command.records));
      return {};
    case "flush":
      await sending;
      return { results: results.splice(0) };
    default:
      throw new Error(`this client cannot ${command.op}`);
  }
}

async function main() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const reply = await run(JSON.parse(line)).catch((error) => ({ error: String(error) }));
    console.log(JSON.stringify(reply));
  }
  process.exit();
}

main();
