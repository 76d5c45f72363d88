//! `generate`, `inspect`, `export` and `serve --capture`, in front of scripted servers.

mod capture;
mod conversations;
mod counts;
mod faults;
mod format_1;
mod ids;
mod inspect;
mod money;
mod providers;
mod resuming;
mod rig;
mod sessions;
mod sources;
mod upstreams;
