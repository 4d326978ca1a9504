//! The HTTP routes and the status page.
