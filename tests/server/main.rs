//! The `verirow` binary, tested over HTTP as a client would use it.

mod any_request;
mod api;
mod bad_input;
mod budget;
mod compare;
mod control_tokens;
mod cors;
mod cuda;
mod drafters;
mod families;
mod generate;
mod grammars;
mod lifecycle;
mod loading;
mod openapi;
mod own_row;
mod padded_head;
mod precision;
mod real_model;
mod same_bits;
mod scoring;
mod support;
mod tenants;
mod text;
mod thinking;
mod tools;
