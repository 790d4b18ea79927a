//! Renders the per-tenant series that a scraper is allowed to see. Each tenant has its own registry, because the
//! exporter can neither filter nor remove a series.

use std::collections::BTreeMap;
use std::fmt::Write;

use indexmap::IndexMap;

use super::registry::Registry;
use super::tenants::TenantMetrics;
use crate::engine::TenantId;

/// Says which series of the tenants a scrape sees.
#[derive(Clone, Copy)]
pub enum TenantView {
    /// Each quantity is summed over all tenants, and has no `tenant` label.
    Sums,
    Own(TenantId),
    Each,
}

/// Parsed Prometheus text. It maps each metric's `HELP` and `TYPE` lines to the values of that metric's series.
#[derive(Clone, Default)]
struct Families(IndexMap<String, IndexMap<String, f64>>);

impl Families {
    /// Adds the values in `text` to those of the same series. With a `tenant`, each series gets that label first.
    fn add(&mut self, text: &str, tenant: Option<&str>) {
        // A tenant's name has no character that a label would have to escape.
        let opening = tenant.map_or("{".to_owned(), |name| format!("{{tenant=\"{name}\","));
        for family in text.split_terminator("\n\n") {
            let (comments, samples): (Vec<_>, Vec<_>) = family.lines().partition(|line| line.starts_with('#'));
            let values = self.0.entry(comments.join("\n")).or_default();
            for (series, value) in samples.iter().filter_map(|line| line.rsplit_once(' ')) {
                let value: f64 = value.parse().expect("the exporter writes numbers");
                *values.entry(series.replacen('{', &opening, 1)).or_default() += value;
            }
        }
    }

    fn write_to(&self, page: &mut String) -> std::fmt::Result {
        for (comments, values) in &self.0 {
            writeln!(page, "{comments}")?;
            for (series, value) in values {
                writeln!(page, "{series} {value}")?;
            }
            writeln!(page)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct TenantSeries {
    tenants: BTreeMap<TenantId, (String, Registry)>,
    /// The final counts of removed tenants. They stay in the sums, because a Prometheus counter must never decrease.
    removed: Families,
}

impl TenantSeries {
    pub fn add(&mut self, id: TenantId, name: &str, registry: Registry) -> TenantMetrics {
        let metrics = TenantMetrics::new(&registry);
        self.tenants.insert(id, (name.to_owned(), registry));
        metrics
    }

    pub fn remove(&mut self, id: TenantId) {
        let Some((_, registry)) = self.tenants.remove(&id) else { return };
        self.removed.add(&registry.handle().render(), None);
        self.removed.0.retain(|comments, _| !comments.ends_with(" gauge"));
    }

    pub fn upkeep(&self) {
        for (_, registry) in self.tenants.values() {
            registry.handle().run_upkeep();
        }
    }

    pub fn render(&self, view: TenantView, page: &mut String) {
        let is_summed = matches!(view, TenantView::Sums);
        let mut families = if is_summed { self.removed.clone() } else { Families::default() };
        for (&id, (name, registry)) in &self.tenants {
            let is_hidden = matches!(view, TenantView::Own(own) if own != id);
            if !is_hidden {
                families.add(&registry.handle().render(), (!is_summed).then_some(name));
            }
        }
        families.write_to(page).expect("a string takes any text");
    }
}
