//! `truetoken serve` from the outside: the real binary, between an HTTP client and a scripted server.

mod answer;
mod apis;
mod arguments;
mod detection;
mod dialects;
mod families;
mod history;
mod inspector;
mod markup;
mod operation;
mod outages;
mod pass_through;
mod recovery;
mod replay;
mod reported;
mod request_ids;
mod requests;
mod rig;
mod schemas;
mod script;
mod service;
mod streams;
#[cfg(target_os = "linux")]
mod stress;
mod team;
mod tool_choice;
