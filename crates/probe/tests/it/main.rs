//! The probe against scripted servers, judged by its reports.

mod comparison;
mod faults;
mod measures;
mod parsers;
mod rates;
mod reports;
mod requests;
mod restraint;
mod rig;
