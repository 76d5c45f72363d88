//! The gateway as a library, in this process, between an HTTP client and a scripted server.

mod attachments;
mod differential;
mod models;
mod rig;
mod servers;
mod token_mode;
