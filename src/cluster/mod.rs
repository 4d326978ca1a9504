//! Talking to brokers: where they are, TLS, and reading the log.
