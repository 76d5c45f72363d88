//! The gateway as a library, in this process, between an HTTP client and a scripted server.

mod attachments;
mod differential;
mod dynamo;
mod families;
mod loaded_tools;
mod models;
mod resuming;
mod rig;
mod routers;
mod servers;
mod sessions;
mod token_mode;
