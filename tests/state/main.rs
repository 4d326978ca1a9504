//! The embedded store: its window in memory, and its state directory through crashes and damage.

mod directory;
mod disk;
mod files;
mod intercept;
mod producers;
mod support;
mod window;
