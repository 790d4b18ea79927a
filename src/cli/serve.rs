//! `verirow serve`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::NaiveDate;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::compute::ComputeArguments;
use super::{Error, count};
use crate::api::{self, Limits, Service};
use crate::draft::{DraftSizing, Drafter, LookupDrafter};
use crate::engine::{Engine, EngineOptions};
use crate::model::{self, CapacityRequest, LoadOptions};
use crate::telemetry::{Metrics, MetricsSetup};
use crate::tensor::PAGE_TOKENS;

const METRICS_UPKEEP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Speculation {
    /// Every drafter that the server has, as far as it pays
    Auto,
    /// Drafts from earlier text of the same sequence
    Lookup,
    Off,
}

#[derive(Args)]
pub struct ServeArguments {
    /// A Hugging Face Hub id, or a folder
    #[arg(long, env = "VERIROW_MODEL", value_name = "ID|PATH", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,

    /// The model's name in the API and the metrics [default: as given to --model]
    #[arg(long, env = "VERIROW_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,

    /// The address to listen on
    #[arg(long, env = "VERIROW_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "VERIROW_PORT", default_value_t = 8000)]
    port: u16,

    #[command(flatten)]
    compute: ComputeArguments,

    /// The most tokens in a prompt and its reply [default: the model's, as far as the KV cache holds it]
    #[arg(long, env = "VERIROW_MAX_MODEL_LEN", value_name = "N", value_parser = count(2, 1 << 32))]
    max_model_len: Option<usize>,

    /// The KV cache's size; memory is touched only when used [default: from the memory limit]
    #[arg(long, env = "VERIROW_KV_CACHE_TOKENS", value_name = "N", value_parser = count(16, 1 << 32))]
    kv_cache_tokens: Option<usize>,

    /// A step's token budget, drafts included
    #[arg(long, env = "VERIROW_MAX_BATCH_TOKENS", value_name = "N", default_value_t = 256, value_parser = count(1, 65_536))]
    max_batch_tokens: usize,

    /// Don't reuse the KV pages of earlier prompts
    #[arg(long, env = "VERIROW_NO_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    no_prefix_cache: bool,

    /// Where drafts come from; the output is the same with any
    #[arg(long, env = "VERIROW_SPECULATION", default_value = "auto")]
    speculation: Speculation,

    /// Fix the draft length [default: adaptive]
    #[arg(long, env = "VERIROW_DRAFT_TOKENS", value_name = "N", value_parser = count(1, 64))]
    draft_tokens: Option<usize>,

    /// The most alternatives for one token, on /inference/v1/generate and in prompt_logprobs
    #[arg(long, env = "VERIROW_MAX_LOGPROBS", value_name = "N", default_value_t = 1024, value_parser = count(1, 1 << 24))]
    max_logprobs: usize,

    /// The most logprobs in one reply
    #[arg(long, env = "VERIROW_MAX_LOGPROB_CELLS", value_name = "N", default_value_t = 16_000_000, value_parser = count(1, 1 << 40))]
    max_logprob_cells: usize,

    /// Return the sampling support of every sampled request to /inference/v1/generate
    #[arg(long, env = "VERIROW_RETURN_SAMPLING_MASK", value_parser = BoolishValueParser::new())]
    return_sampling_mask: bool,

    /// The date that a chat template takes for today [default: the date in UTC]
    #[arg(long, env = "VERIROW_TEMPLATE_DATE", value_name = "YYYY-MM-DD")]
    template_date: Option<NaiveDate>,

    /// Write each emitted token's full row of logits into this folder
    #[arg(long, env = "VERIROW_DUMP_LOGITS", value_name = "DIR")]
    dump_logits: Option<PathBuf>,
}

impl ServeArguments {
    fn engine_options(&self) -> EngineOptions {
        let lookup = || Box::new(LookupDrafter::default()) as Box<dyn Drafter>;
        EngineOptions {
            token_budget: self.max_batch_tokens,
            prefix_cache: !self.no_prefix_cache,
            drafter: (self.speculation != Speculation::Off).then(lookup),
            draft_sizing: self.draft_tokens.map_or(DraftSizing::Adaptive, DraftSizing::Fixed),
            dump_folder: self.dump_logits.clone(),
        }
    }
}

pub fn run(arguments: ServeArguments) -> Result<(), Error> {
    // What can fail at once does so before any download.
    let backend = arguments.compute.backend()?;
    if let Some(folder) = &arguments.dump_logits {
        std::fs::create_dir_all(folder).map_err(|error| format!("--dump-logits {}: {error}", folder.display()))?;
    }
    let listener = TcpListener::bind((arguments.host.as_str(), arguments.port))
        .map_err(|error| format!("could not listen on {}:{}: {error}", arguments.host, arguments.port))?;
    let address = listener.local_addr()?;

    let start = Instant::now();
    let capacity =
        CapacityRequest { max_model_len: arguments.max_model_len, kv_cache_tokens: arguments.kv_cache_tokens };
    let (card, decoder) =
        model::load(&arguments.model, backend, LoadOptions { capacity, template_date: arguments.template_date })?;
    tracing::info!(
        kernels = arguments.compute.isa()?.set().name(),
        threads = arguments.compute.threads(),
        max_model_len = card.capacity.max_model_len,
        kv_cache_tokens = card.capacity.pages * PAGE_TOKENS,
        fingerprint = card.fingerprint,
        "loaded {} in {:.1} s",
        card.source,
        start.elapsed().as_secs_f64(),
    );

    let options = arguments.engine_options();
    let limits = Limits {
        max_logprobs: arguments.max_logprobs,
        max_logprob_cells: arguments.max_logprob_cells,
        return_sampling_mask: arguments.return_sampling_mask,
    };
    let model_name = arguments.served_model_name.unwrap_or(arguments.model);
    let metrics = Arc::new(Metrics::new(&MetricsSetup {
        model_name: &model_name,
        pages: card.capacity.pages,
        prefix_cache: options.prefix_cache,
        drafter: options.drafter.as_ref().map(|drafter| drafter.name()),
        max_draft_tokens: options.draft_sizing.max_tokens(),
    }));
    actix::System::new().block_on(async {
        actix::spawn(keep_up(Arc::clone(&metrics)));
        let engine = Engine::start(decoder, &card, options, Arc::clone(&metrics));
        let greeting = greeting(address, card.template.is_some());
        let server = api::serve(
            listener,
            Service { limits, model_name, card, engine, metrics, started: chrono::Utc::now().timestamp() },
        )?;
        // A closed standard output is no reason not to serve.
        writeln!(std::io::stdout(), "{greeting}").ok();
        Ok(server.await?)
    })
}

async fn keep_up(metrics: Arc<Metrics>) {
    loop {
        tokio::time::sleep(METRICS_UPKEEP).await;
        metrics.upkeep();
    }
}

fn greeting(address: SocketAddr, chats: bool) -> String {
    let reachable = if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    let (route, body) = if chats {
        (
            "chat/completions",
            r#"{"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 16, "logprobs": true}"#,
        )
    } else {
        ("completions", r#"{"prompt": "The sky is", "logprobs": 1}"#)
    };
    format!(
        "verirow is listening on http://{address}\nTry:\n  \
         curl http://{reachable}/v1/{route} -H 'Content-Type: application/json' -d '{body}'"
    )
}
