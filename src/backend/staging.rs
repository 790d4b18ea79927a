//! The only way for data to pass between the host's memory and a device's.
//!
//! Device code accepts only a [`Memory::Address`], which only the device's memory can create. A host slice gets an
//! address in place if memory is unified, and by being copied otherwise. Using a host address as a device address would
//! work with unified memory and crash on a discrete GPU, so the types rule it out on both.

use super::Result;

/// A device's memory. All sizes are in 32-bit words.
pub trait Memory {
    type Address: Copy;
    /// A buffer on the device, which starts empty and only ever grows.
    type Buffer: Default;

    /// Returns the address at which the device reads `host` in place, or `None` if it can't read the host's memory.
    fn lend(host: &[u32]) -> Option<Self::Address>;
    /// Returns the contents of `buffer` in place, or `None` if the host can't read the device's memory.
    fn view(buffer: &Self::Buffer) -> Option<&[u32]>;
    /// Copies `host` to the start of `buffer`, which grows if it must.
    fn upload(&mut self, host: &[u32], buffer: &mut Self::Buffer) -> Result<Self::Address>;
    fn download(&mut self, buffer: &Self::Buffer, host: &mut [u32]) -> Result<()>;
}

/// Reusable buffers for copies to and from a device. A result borrows its `Staging`, so two results that are live
/// together need one each.
pub struct Staging<M: Memory> {
    on_device: M::Buffer,
    on_host: Vec<u32>,
}

impl<M: Memory> Default for Staging<M> {
    fn default() -> Self {
        Self { on_device: M::Buffer::default(), on_host: Vec::new() }
    }
}

/// The device address of staged data. It borrows the source and the staging buffer, so neither can change while the
/// address is in use.
pub struct Staged<'a, M: Memory> {
    pub address: M::Address,
    _source: &'a [u32],
}

impl<M: Memory> Staging<M> {
    pub fn on_device<'a>(&'a mut self, memory: &mut M, host: &'a [u32]) -> Result<Staged<'a, M>> {
        let address = match M::lend(host) {
            Some(address) => address,
            None => memory.upload(host, &mut self.on_device)?,
        };
        Ok(Staged { address, _source: host })
    }

    /// Returns the first `words` words of `buffer`, which are copied only if the host can't read them in place.
    pub fn on_host<'a>(&'a mut self, memory: &mut M, buffer: &'a M::Buffer, words: usize) -> Result<&'a [u32]> {
        if let Some(shared) = M::view(buffer) {
            return Ok(&shared[..words]);
        }
        if self.on_host.len() < words {
            self.on_host.resize(words, 0);
        }
        memory.download(buffer, &mut self.on_host[..words])?;
        Ok(&self.on_host[..words])
    }
}

/// The memory of the CPU back end, which is the host's own.
pub struct HostMemory;

impl Memory for HostMemory {
    type Address = *const u32;
    type Buffer = Vec<f32>;

    fn lend(host: &[u32]) -> Option<*const u32> {
        Some(host.as_ptr())
    }

    fn view(buffer: &Vec<f32>) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(buffer))
    }

    fn upload(&mut self, _: &[u32], _: &mut Vec<f32>) -> Result<*const u32> {
        unreachable!("unified memory is never copied")
    }

    fn download(&mut self, _: &Vec<f32>, _: &mut [u32]) -> Result<()> {
        unreachable!("unified memory is never copied")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fake device that shares the host's memory if `UNIFIED` is true, and otherwise has its own.
    #[derive(Default)]
    struct Fake<const UNIFIED: bool> {
        /// A discrete device's allocations, indexed by address.
        allocations: Vec<Vec<u32>>,
        copies: usize,
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Address {
        Host(*const u32),
        Device(usize),
    }

    #[derive(Default)]
    struct Buffer {
        shared: Vec<u32>,
        allocation: Option<usize>,
    }

    impl<const UNIFIED: bool> Memory for Fake<UNIFIED> {
        type Address = Address;
        type Buffer = Buffer;

        fn lend(host: &[u32]) -> Option<Address> {
            UNIFIED.then_some(Address::Host(host.as_ptr()))
        }

        fn view(buffer: &Buffer) -> Option<&[u32]> {
            UNIFIED.then_some(&buffer.shared)
        }

        fn upload(&mut self, host: &[u32], buffer: &mut Buffer) -> Result<Address> {
            let place = match buffer.allocation {
                Some(place) if self.allocations[place].len() >= host.len() => place,
                _ => {
                    self.allocations.push(vec![0; host.len()]);
                    self.allocations.len() - 1
                }
            };
            self.allocations[place][..host.len()].copy_from_slice(host);
            buffer.allocation = Some(place);
            self.copies += 1;
            Ok(Address::Device(place))
        }

        fn download(&mut self, buffer: &Buffer, host: &mut [u32]) -> Result<()> {
            host.copy_from_slice(&self.allocations[buffer.allocation.unwrap()][..host.len()]);
            self.copies += 1;
            Ok(())
        }
    }

    type Discrete = Fake<false>;

    impl Discrete {
        /// Reads device memory as a kernel would, and so returns `None` for a host address.
        fn read(&self, address: Address, words: usize) -> Option<&[u32]> {
            let Address::Device(place) = address else { return None };
            Some(&self.allocations[place][..words])
        }
    }

    #[test]
    fn unified_memory_is_wrapped_in_place() {
        let memory = &mut Fake::<true>::default();
        let mut staging = Staging::default();
        let rows = [1, 2, 3];
        assert_eq!(staging.on_device(memory, &rows).unwrap().address, Address::Host(rows.as_ptr()));
        let buffer = Buffer { shared: vec![4, 5, 6], allocation: None };
        assert!(std::ptr::eq(staging.on_host(memory, &buffer, 2).unwrap(), &buffer.shared[..2]));
        assert_eq!((memory.copies, staging.on_host.capacity()), (0, 0));
    }

    #[test]
    fn discrete_memory_is_copied_into_one_buffer_that_only_grows() {
        let memory = &mut Discrete::default();
        let mut staging = Staging::default();
        for (words, allocations) in [(4, 1), (2, 1), (4, 1), (9, 2), (1, 2), (9, 2)] {
            let rows: Vec<u32> = (words as u32..).take(words).collect();
            assert_eq!(memory.read(Address::Host(rows.as_ptr()), words), None, "it refuses a host address");
            let address = staging.on_device(memory, &rows).unwrap().address;
            assert_eq!((memory.read(address, words), memory.allocations.len()), (Some(&rows[..]), allocations));
        }
        let buffer = std::mem::take(&mut staging.on_device);
        let mut back = Staging::default();
        let first = back.on_host(memory, &buffer, 9).unwrap().as_ptr();
        for words in [2, 9] {
            let rows = back.on_host(memory, &buffer, words).unwrap();
            assert!(rows.as_ptr() == first && rows.iter().copied().eq((9..).take(words)));
        }
    }

    #[test]
    fn staging_prompt_rows_leaves_live_sampling_rows_intact() {
        let memory = &mut Discrete::default();
        let [mut sampling, mut prompt] = [Staging::default(), Staging::default()];
        let live = sampling.on_device(memory, &[1, 2]).unwrap();
        // This line would not compile with `sampling`, which `live` still borrows.
        let scored = prompt.on_device(memory, &[7, 8]).unwrap();
        assert_eq!([live.address, scored.address].map(|rows| memory.read(rows, 2).unwrap()), [[1, 2], [7, 8]]);
        // The borrow matters, because the next call overwrites the same buffer once nothing is live.
        let stale = live.address;
        sampling.on_device(memory, &[7, 8]).unwrap();
        assert_eq!(memory.read(stale, 2).unwrap(), [7, 8]);
    }
}
