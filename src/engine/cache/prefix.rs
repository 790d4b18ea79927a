//! The page hashes that serve as keys in the prefix cache, like vLLM's block hashes.

use sha2::{Digest, Sha256};

use crate::engine::ids::TenantId;
use crate::engine::request::Prompt;
use crate::tensor::PAGE_TOKENS;

/// Identifies a full page by its tokens, all tokens before them and their scope. The hash is cryptographic, so that
/// nobody can construct a prompt that is given another prompt's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageDigest([u8; 32]);

impl PageDigest {
    /// Returns the digest of the page for the same positions in a window's table.
    pub fn of_window(self, table: usize) -> Self {
        self.tagged(2 * table as u64 + 1)
    }

    /// Returns the digest of one page of the recurrent state after these positions.
    pub fn of_snapshot(self, part: usize) -> Self {
        self.tagged(2 * part as u64 + 2)
    }

    /// We XOR the tag into the first eight bytes and do not hash again. The other 24 bytes still prevent collisions.
    fn tagged(mut self, tag: u64) -> Self {
        self.0.iter_mut().zip(tag.to_le_bytes()).for_each(|(byte, tag)| *byte ^= tag);
        self
    }

    /// Starts the hash of the page after this one.
    fn next_hasher(self) -> Sha256 {
        Sha256::new_with_prefix(b"page").chain_update(self.0)
    }
}

/// Sequences share cached pages only within one scope of one tenant.
#[derive(Clone, Copy, Debug)]
pub struct CacheScope(PageDigest);

impl CacheScope {
    pub fn new(salt: &str) -> Self {
        Self(PageDigest(Sha256::new_with_prefix(b"salt").chain_update(salt).finalize().into()))
    }

    /// Narrows the scope to one adapter's content, whatever its name or path.
    pub fn with_adapter(self, digest: u128) -> Self {
        let hasher = Sha256::new_with_prefix(b"lora").chain_update(self.0.0).chain_update(digest.to_le_bytes());
        Self(PageDigest(hasher.finalize().into()))
    }

    /// Returns a 64-bit key of the tenant and this scope, for uses where a collision would only cost a wrong draft.
    pub fn short_key(self, tenant: TenantId) -> u64 {
        u64::from_le_bytes(self.root(tenant).0.as_chunks().0[0])
    }

    /// Returns the digest that precedes the first page.
    fn root(self, tenant: TenantId) -> PageDigest {
        PageDigest(self.0.next_hasher().chain_update(tenant.0.to_le_bytes()).finalize().into())
    }
}

/// One sequence's digests, with one for each full page of its tokens.
pub struct PrefixDigests {
    /// Without a root the sequence has no digests, and so shares nothing.
    root: Option<PageDigest>,
    prompt: Prompt,
    uses_long_rope: bool,
    digests: Vec<PageDigest>,
}

impl PrefixDigests {
    pub fn new(scope: Option<CacheScope>, tenant: TenantId, prompt: Prompt) -> Self {
        Self { root: scope.map(|scope| scope.root(tenant)), prompt, uses_long_rope: false, digests: Vec::new() }
    }

    pub fn set_long_rope(&mut self, is_long: bool) {
        self.uses_long_rope = is_long;
        self.digests.clear();
    }

    /// Returns false if the sequence shares nothing.
    pub fn are_kept(&self) -> bool {
        self.root.is_some()
    }

    /// Adds the digests of any new full pages. `tokens` are the prompt's ids and the reply so far, or a prefix of them.
    pub fn update(&mut self, tokens: &[u32]) {
        let Some(mut root) = self.root else { return };
        if self.uses_long_rope && self.digests.is_empty() {
            root = PageDigest(Sha256::new_with_prefix(b"long").chain_update(root.0).finalize().into());
        }
        for page in self.digests.len()..tokens.len() / PAGE_TOKENS {
            let positions = page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS;
            let first_generated = self.prompt.tokens().len().clamp(positions.start, positions.end);
            let mut hasher = self.digests.last().unwrap_or(&root).next_hasher();
            self.prompt.hash_into(positions.start..first_generated, &mut hasher);
            for token in &tokens[first_generated..positions.end] {
                hasher.update(token.to_le_bytes());
            }
            self.digests.push(PageDigest(hasher.finalize().into()));
        }
    }

    /// Returns the digests of the pages that lie wholly within the first `positions`.
    pub fn within(&self, positions: usize) -> &[PageDigest] {
        &self.digests[..self.digests.len().min(positions / PAGE_TOKENS)]
    }
}
