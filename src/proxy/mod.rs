//! Listeners, and one client's exchange with one broker.
