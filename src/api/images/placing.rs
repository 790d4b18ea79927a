//! Puts images in the places of the placeholders among a prompt's token ids.

use std::sync::Arc;

use super::processing::image_input;
use crate::api::error::ApiError;
use crate::api::parsing::Parsing;
use crate::api::reading::Result;
use crate::engine::{ImageSpan, Prompt};
use crate::images::{Image, PlannedSpan};

/// Makes a prompt of `tokens`, which have one placeholder for each span of `images`. An error names `field`.
pub fn place_images(parsing: &Parsing, field: &str, tokens: Vec<u32>, images: &[Arc<Image>]) -> Result<Prompt> {
    if images.is_empty() {
        return Ok(tokens.into());
    }
    let placeholder = &image_input(parsing.service, field)?.processor.placeholder;
    let planned = || images.iter().flat_map(|image| image.plan.spans.iter().map(move |span| (image, span)));
    if tokens.iter().filter(|&&id| id == placeholder.id).count() != planned().count() {
        return Err(ApiError::invalid(field, format!("has the token {} where there is no image", placeholder.text)));
    }
    let rows: usize = images.iter().map(|image| image.plan.rows()).sum();
    parsing.hold(2 * ((tokens.len() + rows) * size_of::<u32>() + planned().count() * size_of::<ImageSpan>()))?;
    let mut expanded = Vec::with_capacity(tokens.len() + rows);
    let mut spans = Vec::new();
    let mut texts = tokens.split(|&id| id == placeholder.id);
    for ((image, PlannedSpan { tile, rows }), text) in planned().zip(&mut texts) {
        expanded.extend(text);
        spans.push(ImageSpan { start: expanded.len(), tile: Arc::clone(&image.tiles[*tile]), rows: rows.clone() });
        expanded.resize(expanded.len() + rows.len(), placeholder.id);
    }
    expanded.extend(texts.flatten());
    Ok(Prompt::new(expanded, spans.into()))
}

/// Makes a prompt of a client's `ids`. They have either the chat template's one placeholder for each image, or all of
/// each image's tokens, as `/tokenize` returns them.
pub fn place_among_ids(parsing: &Parsing, field: &str, ids: Vec<u32>, images: &[Arc<Image>]) -> Result<Prompt> {
    if images.is_empty() {
        return Ok(ids.into());
    }
    let processor = &image_input(parsing.service, field)?.processor;
    // The ids that are already expanded must be just those that collapsing and expanding them again gives.
    let collapsed = collapse(&ids, processor.placeholder.id, images);
    let as_expanded = place_images(parsing, field, collapsed, images).ok().filter(|prompt| prompt.tokens()[..] == ids);
    // An image of a single row has one placeholder either way, so the rest of its text tells the two forms apart.
    let has_text = |image: &Arc<Image>| {
        let tokens = parsing.encode(field, &image.plan.text.trim().to_owned().into(), false, usize::MAX);
        tokens.is_ok_and(|tokens| ids.windows(tokens.len()).any(|window| window == tokens))
    };
    if let Some(prompt) = as_expanded.filter(|_| images[0].plan.rows() > 1 || has_text(&images[0])) {
        return Ok(prompt);
    }
    let template_placeholder = &processor.template_placeholder;
    let found = ids.iter().filter(|&&id| id == template_placeholder.id).count();
    if found != images.len() {
        let problem = format!(
            "must have the token {} ({}) once for each of the {} images, or all their tokens as /tokenize gives them; \
             it has {found}",
            template_placeholder.id,
            template_placeholder.text,
            images.len()
        );
        return Err(ApiError::invalid(field, problem));
    }
    let tokens = with_image_texts(parsing, field, &ids, template_placeholder.id, images)?;
    place_images(parsing, field, tokens, images)
}

/// Leaves one placeholder of each span's run.
fn collapse(ids: &[u32], placeholder: u32, images: &[Arc<Image>]) -> Vec<u32> {
    let mut lengths = images.iter().flat_map(|image| &image.plan.spans).map(|span| span.rows.len());
    let mut collapsed = Vec::new();
    let mut position = 0;
    while let Some(&id) = ids.get(position) {
        collapsed.push(id);
        position += if id == placeholder { lengths.next().unwrap_or(1) } else { 1 };
    }
    collapsed
}

/// Replaces each `placeholder` with the tokens of its image's text. If that text begins or ends with a line break, it is
/// tokenized together with the line breaks beside it, as it would be in a chat.
fn with_image_texts(
    parsing: &Parsing,
    field: &str,
    ids: &[u32],
    placeholder: u32,
    images: &[Arc<Image>],
) -> Result<Vec<u32>> {
    let line_breaks = |id: &u32| {
        let bytes = parsing.service.tokens().bytes(*id);
        (!bytes.is_empty() && bytes.iter().all(|&byte| byte == b'\n')).then(|| "\n".repeat(bytes.len()))
    };
    let mut tokens = Vec::new();
    let mut images = images.iter();
    let mut ids = ids.iter().peekable();
    while let Some(&id) = ids.next() {
        let Some(image) = (id == placeholder).then(|| images.next()).flatten() else {
            tokens.push(id);
            continue;
        };
        let mut text = image.plan.text.clone();
        if let Some(before) = tokens.last().and_then(line_breaks).filter(|_| text.starts_with('\n')) {
            tokens.pop();
            text.insert_str(0, &before);
        }
        if let Some(after) = ids.peek().copied().and_then(line_breaks).filter(|_| text.ends_with('\n')) {
            ids.next();
            text += &after;
        }
        tokens.extend(parsing.encode(field, &text.into(), false, usize::MAX)?);
    }
    Ok(tokens)
}
