//! The probe against scripted servers, judged by its reports.

mod agents;
mod comparison;
mod costs;
mod faults;
mod measures;
mod parsers;
mod rates;
mod reports;
mod requests;
mod restraint;
mod rig;
mod settings;
mod template;
