//! The page hashes that serve as keys in the prefix cache, like vLLM's block hashes.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::request::Prompt;
use crate::tensor::PAGE_TOKENS;

/// Identifies a page, or its first positions, by their tokens, all tokens before them and their scope. The hash is
/// cryptographic, so that nobody can construct a prompt that is given another prompt's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageDigest([u8; 32]);

impl PageDigest {
    pub fn bytes(self) -> [u8; 32] {
        self.0
    }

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
pub struct CacheScope {
    digest: PageDigest,
    pub is_salted: bool,
}

impl CacheScope {
    pub fn new(salt: &str) -> Self {
        let digest = PageDigest(Sha256::new_with_prefix(b"salt").chain_update(salt).finalize().into());
        Self { digest, is_salted: !salt.is_empty() }
    }

    /// Narrows the scope to one adapter's content, whatever its name or path.
    pub fn with_adapter(self, digest: u128) -> Self {
        let hasher = Sha256::new_with_prefix(b"lora").chain_update(self.digest.0).chain_update(digest.to_le_bytes());
        Self { digest: PageDigest(hasher.finalize().into()), ..self }
    }

    /// Narrows the scope to the sequences of one request, which is named by its first sequence.
    pub fn private_to(self, first: SequenceId) -> Self {
        let hasher = Sha256::new_with_prefix(b"only").chain_update(self.digest.0).chain_update(first.0.to_le_bytes());
        Self { digest: PageDigest(hasher.finalize().into()), ..self }
    }

    /// Returns a 64-bit key of the tenant and this scope, for uses where a collision would only cost a wrong draft.
    pub fn short_key(self, tenant: TenantId) -> u64 {
        u64::from_le_bytes(self.root(tenant).0.as_chunks().0[0])
    }

    pub fn key_of_tile(self, tenant: TenantId, tile: &[u8; 32]) -> PageDigest {
        PageDigest(
            Sha256::new_with_prefix(b"tile").chain_update(self.root(tenant).0).chain_update(tile).finalize().into(),
        )
    }

    /// Returns the digest that precedes the first page.
    fn root(self, tenant: TenantId) -> PageDigest {
        PageDigest(self.digest.next_hasher().chain_update(tenant.0.to_le_bytes()).finalize().into())
    }
}

/// The cache keys of a sequence's first `tokens`.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub tokens: usize,
    pub full_pages: &'a [PageDigest],
    /// The digest of the positions after the full pages, if there are any.
    pub partial_page: Option<PageDigest>,
}

impl<'a> Prefix<'a> {
    pub fn of_pages(full_pages: &'a [PageDigest]) -> Self {
        Self { tokens: full_pages.len() * PAGE_TOKENS, full_pages, partial_page: None }
    }

    /// Returns the digest that stands for the whole prefix, unless the prefix is empty.
    pub fn digest(self) -> Option<PageDigest> {
        self.partial_page.or(self.full_pages.last().copied())
    }
}

/// One sequence's digests, with one for each full page of its tokens and one for each of its branch points.
pub struct PrefixDigests {
    /// Without a root the sequence has no digests, and so shares nothing.
    root: Option<PageDigest>,
    prompt: Prompt,
    uses_long_rope: bool,
    digests: Vec<PageDigest>,
    /// The lengths of the prefixes that the prompt shares with others of its request, in ascending order.
    branch_points: Arc<[usize]>,
    /// For each branch point that the tokens have reached, the digest of its partial page.
    partial_digests: Vec<Option<PageDigest>>,
}

impl PrefixDigests {
    pub fn new(scope: Option<CacheScope>, tenant: TenantId, prompt: Prompt, branch_points: Arc<[usize]>) -> Self {
        Self {
            root: scope.map(|scope| scope.root(tenant)),
            prompt,
            uses_long_rope: false,
            digests: Vec::new(),
            branch_points,
            partial_digests: Vec::new(),
        }
    }

    pub fn set_long_rope(&mut self, is_long: bool) {
        self.uses_long_rope = is_long;
        self.digests.clear();
        self.partial_digests.clear();
    }

    pub fn prompt_length(&self) -> usize {
        self.prompt.tokens().len()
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
        let new_points = &self.branch_points[self.partial_digests.len()..];
        for &point in new_points.iter().take_while(|&&point| point <= tokens.len()) {
            let partial_page = point - point % PAGE_TOKENS..point;
            let mut hasher = self.within(point).last().unwrap_or(&root).next_hasher();
            self.prompt.hash_into(partial_page.clone(), &mut hasher);
            self.partial_digests.push((!partial_page.is_empty()).then(|| PageDigest(hasher.finalize().into())));
        }
    }

    /// Yields the prefixes that end at a branch point and whose lengths are in `lengths`, the shortest first.
    pub fn branches(&self, lengths: Range<usize>) -> impl DoubleEndedIterator<Item = Prefix<'_>> {
        let points = self.branch_points.iter().zip(&self.partial_digests);
        points.filter(move |(point, _)| lengths.contains(*point)).map(|(&tokens, &partial_page)| Prefix {
            tokens,
            full_pages: self.within(tokens),
            partial_page,
        })
    }

    /// Returns the prefix of `tokens`, which must end at the end of a page or at a branch point.
    pub fn prefix(&self, tokens: usize) -> Prefix<'_> {
        let branch = self.branches(tokens..tokens + 1).next();
        branch.unwrap_or_else(|| Prefix::of_pages(self.within(tokens)))
    }

    /// Returns the digests of the pages that lie wholly within the first `positions`.
    pub fn within(&self, positions: usize) -> &[PageDigest] {
        &self.digests[..self.digests.len().min(positions / PAGE_TOKENS)]
    }
}
