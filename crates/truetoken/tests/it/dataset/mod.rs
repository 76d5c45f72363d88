//! `generate`, `inspect`, `export` and `serve --capture`, in front of scripted servers.

mod capture;
mod conversations;
mod faults;
mod ids;
mod inspect;
mod money;
mod providers;
mod resuming;
mod rig;
mod sources;
