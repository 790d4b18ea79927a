//! The `verirow` binary, tested over HTTP as a client would use it.

mod api;
mod bad_input;
mod hub;
mod lifecycle;
mod loading;
mod own_row;
mod padded_head;
mod real_model;
mod same_bits;
mod support;
mod text;
