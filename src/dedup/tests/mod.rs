//! The specification of the decisions: a file for each subject, and a named row for each rule.
//! `scripts/mutate` shows that the rows notice when a safety rule is taken out.

/// Each row, `name: actual => expected;`, is a test of its own.
macro_rules! table {
    ($($name:ident: $actual:expr => $expected:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_eq!($actual, $expected);
        }
    )*};
}

mod builder;
mod failures;
mod floor;
mod ledger;
mod sequence;
mod settle;
mod transaction;
mod twins;
mod window;
