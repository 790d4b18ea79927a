//! The tiny models' forward pass in plain f64: an oracle that shares no code with the server.

use super::tiny_model::{EPSILON, HEAD_DIM, KV_HEADS, LAYERS, QUERY_HEADS, THETA, TinyModel};

pub fn log_softmax(logits: &[f64]) -> Vec<f64> {
    let peak = logits.iter().copied().fold(f64::MIN, f64::max);
    let log_total = logits.iter().map(|logit| (logit - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit - peak - log_total).collect()
}

fn dot(a: impl IntoIterator<Item = f64>, b: &[f64]) -> f64 {
    a.into_iter().zip(b).map(|(a, b)| a * b).sum()
}

fn rotate(mut heads: Vec<f64>, position: usize) -> Vec<f64> {
    for head in heads.chunks_mut(HEAD_DIM) {
        for low in 0..HEAD_DIM / 2 {
            let (sin, cos) = (position as f64 * THETA.powf(-2.0 * low as f64 / HEAD_DIM as f64)).sin_cos();
            let a = head[low];
            let b = head[low + HEAD_DIM / 2];
            (head[low], head[low + HEAD_DIM / 2]) = (a * cos - b * sin, a * sin + b * cos);
        }
    }
    heads
}

fn attend(queries: &[f64], history: &[[Vec<f64>; 2]]) -> Vec<f64> {
    let mut mixed = Vec::new();
    for (head, query) in queries.chunks(HEAD_DIM).enumerate() {
        let start = head / (QUERY_HEADS / KV_HEADS) * HEAD_DIM;
        let score = |[keys, _]: &[Vec<f64>; 2]| dot(query.iter().copied(), &keys[start..]) / (HEAD_DIM as f64).sqrt();
        let weights: Vec<f64> =
            log_softmax(&history.iter().map(score).collect::<Vec<_>>()).iter().map(|log| log.exp()).collect();
        mixed.extend((start..start + HEAD_DIM).map(|at| dot(history.iter().map(|[_, values]| values[at]), &weights)));
    }
    mixed
}

impl TinyModel {
    fn project(&self, name: &str, input: &[f64]) -> Vec<f64> {
        self.tensors[&format!("{name}.weight")].iter().map(|row| dot(row.iter().map(|&w| w.into()), input)).collect()
    }

    fn norm(&self, name: &str, input: &[f64]) -> Vec<f64> {
        let scale = (dot(input.iter().copied(), input) / input.len() as f64 + EPSILON).sqrt();
        input.iter().zip(&self.tensors[&format!("{name}.weight")][0]).map(|(x, &w)| x / scale * f64::from(w)).collect()
    }

    /// Returns the row of logits after each token, with the head's padding included.
    pub fn logits(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        let mut histories = vec![Vec::new(); LAYERS];
        let mut rows = Vec::new();
        for (position, &token) in tokens.iter().enumerate() {
            let mut state: Vec<f64> =
                self.tensors["model.embed_tokens.weight"][token as usize].iter().map(|&x| x.into()).collect();
            for (layer, history) in histories.iter_mut().enumerate() {
                let name = |part: &str| format!("model.layers.{layer}.{part}");
                let normed = self.norm(&name("input_layernorm"), &state);
                let [q, k, v] =
                    ["q", "k", "v"].map(|part| self.project(&name(&format!("self_attn.{part}_proj")), &normed));
                history.push([rotate(k, position), v]);
                let attended = self.project(&name("self_attn.o_proj"), &attend(&rotate(q, position), history));
                state.iter_mut().zip(attended).for_each(|(x, add)| *x += add);
                let normed = self.norm(&name("post_attention_layernorm"), &state);
                let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| self.project(&name(part), &normed));
                let inner: Vec<f64> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
                state.iter_mut().zip(self.project(&name("mlp.down_proj"), &inner)).for_each(|(x, add)| *x += add);
            }
            rows.push(self.project("lm_head", &self.norm("model.norm", &state)));
        }
        rows
    }

    /// Returns the row of logits that decides each token of `reply`, with the head's padding included.
    pub fn deciding_rows(&self, prompt: &[u32], reply: &[u32]) -> Vec<Vec<f64>> {
        self.logits(&[prompt, &reply[..reply.len() - 1]].concat()).split_off(prompt.len() - 1)
    }
}
