//! Holds the server to its charges: while it serves a request, its heap never grows by more than it charged for it.
//!
//! This program is also the server, so that a counting allocator sees every thread. Each request comes from a tenant
//! of its own, whose highest charge is then that request's. `MEMORY_TEST_MODEL`, `MEMORY_TEST_SEED` and
//! `MEMORY_TEST_CASES` choose others than the usual.

mod images;
mod requests;
#[allow(dead_code, unused_imports)]
#[path = "../server/support/mod.rs"]
mod support;

use std::io::{PipeWriter, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use peak_alloc::PeakAlloc;
use requests::{Case, Requests};
use support::{Server, TinyModel, tokenizer_json, vision_fixture, wait_until};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const CASES: u64 = 150;
const FLAGS: &str = "--port 0 --metrics-port 0 --threads 2 --kv-cache-tokens 16384";

/// Runs the server. For each line on standard input, it prints the heap's peak since the last line and its size now.
fn serve() -> ExitCode {
    std::thread::spawn(|| {
        for _ in std::io::stdin().lines() {
            let peak = HEAP.peak_usage();
            let now = HEAP.current_usage();
            // The next request starts as soon as the line is read, and a later reset would erase its peak.
            HEAP.reset_peak_usage();
            println!("heap {peak} {now}");
        }
    });
    verirow::run()
}

struct Counted {
    server: Server,
    input: PipeWriter,
}

impl Counted {
    fn heap(&mut self) -> (usize, usize) {
        writeln!(self.input).unwrap();
        let line = self.server.greeting.find_map(|line| Some(line.strip_prefix("heap ")?.to_owned())).unwrap();
        let (peak, now) = line.split_once(' ').unwrap();
        (peak.parse().unwrap(), now.parse().unwrap())
    }

    /// Returns how far the heap grew for a request, and the most that was charged for it.
    fn measure(&mut self, tenant: usize, Case { path, body, .. }: &Case) -> (usize, usize) {
        self.server.key = Some(format!("key-{tenant}").leak());
        let body = body.to_string();
        let (_, before) = self.heap();
        let (status, reply) = self.server.post_text(path, &body);
        let (peak, _) = self.heap();
        assert!(status == 200 && !reply.contains("data: {\"error\""), "{status} {reply:.300} for {body:.300}");
        let metric = |name: &str| self.server.metric(name, &[&format!("\"t{tenant}\"")]);
        wait_until("the request to end", || self.server.metric("vllm:num_requests_running", &[]) == 0.0);
        (peak.saturating_sub(before), metric("verirow_tenant_memory_peak_bytes") as usize)
    }
}

fn main() -> ExitCode {
    if std::env::args().nth(1).as_deref() == Some("serve") {
        return serve();
    }
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = setting("MEMORY_TEST_SEED", 0);
    let cases = setting("MEMORY_TEST_CASES", CASES);
    let folder = TinyModel::endless().save();
    let mut tokenizer = tokenizer_json();
    // Splitting into words is what makes tokenizing costly.
    tokenizer["pre_tokenizer"]["use_regex"] = true.into();
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let model = std::env::var_os("MEMORY_TEST_MODEL").unwrap_or(folder.path().into());
    let closest = check(model.as_ref(), 4096, &requests::warm_up(), Requests::new(seed).take(cases as usize).collect());
    // Charges that were far too high would pass too, and refuse what fits.
    assert!(closest > 0.5, "no request came near its charge: {closest}");
    let closest = check(&vision_fixture("gemma3"), 2048, &[images::warm_up()], images::cases());
    // An image is charged from its header, so also for a rotation and for metadata that these files lack.
    assert!(closest > 0.3, "no image came near its charge: {closest}");
    ExitCode::SUCCESS
}

/// Returns the largest share of its charge that a request used.
fn check(model: &Path, context: usize, warm_up: &[Case], cases: Vec<Case>) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let tenant = |id| format!("[[tenant]]\nname = 't{id}'\nkeys = ['key-{id}']\n");
    std::fs::write(folder.path().join("tenants.toml"), (0..=cases.len()).map(tenant).collect::<String>()).unwrap();

    let (commands, input) = std::io::pipe().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("serve").args(FLAGS.split(' ')).arg(format!("--max-model-len={context}"));
    command.arg("--model").arg(model).arg("--tenants");
    command.arg(folder.path().join("tenants.toml")).env("VERIROW_LOG", "off").stdin(commands).stdout(Stdio::piped());
    let mut counted = Counted { server: Server::spawn(command), input };

    // The engine's buffers and the grammar compiler's tables are made once, and are no request's.
    warm_up.iter().for_each(|case| _ = counted.measure(cases.len(), case));
    let mut failures = 0;
    let mut closest = 0.0_f64;
    for (tenant, case) in cases.iter().enumerate() {
        let (used, charged) = counted.measure(tenant, case);
        let share = used as f64 / charged as f64;
        println!("{:<16} {used:>10} bytes of {charged:>10} charged: {share:.2}", case.kind);
        if used > charged {
            println!("  too much, for {} {:.600}", case.path, case.body.to_string());
        }
        failures += usize::from(used > charged);
        closest = closest.max(share);
    }
    assert_eq!(failures, 0, "requests took more memory than was charged for them");
    closest
}
