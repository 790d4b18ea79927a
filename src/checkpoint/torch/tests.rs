//! Tests the reader on a file that PyTorch wrote, on damaged files, and on pickles that aren't plain tensors.

use std::io::Write;

use safetensors::Dtype;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/drafters/eagle3-flat/pytorch_model.bin");
const STORAGE_BYTES: usize = 48;

fn archive(records: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in records {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        writer.start_file(format!("model/{name}"), options).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Puts `pickle` into an archive with one storage, whose bytes count up from zero.
fn with_storage(pickle: &[u8]) -> Vec<u8> {
    let storage: [u8; STORAGE_BYTES] = std::array::from_fn(|index| index as u8);
    archive(&[("data.pkl", pickle), ("data/0", &storage[..])])
}

/// Returns the pickle of a dict with one tensor of f32, called `w`.
fn one_tensor(offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let mut pickle = b"\x80\x02}X\x01\0\0\0wctorch._utils\n_rebuild_tensor_v2\n(".to_vec();
    pickle.extend(b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\0\x30X\x03\0\0\0cpuK\x0ctQ");
    let long = |number: &i64| [0x8a, 8].into_iter().chain(number.to_le_bytes());
    pickle.extend(long(&offset));
    for tuple in [shape, strides] {
        pickle.push(b'(');
        pickle.extend(tuple.iter().flat_map(long));
        pickle.push(b't');
    }
    pickle.extend(b"\x89}tRs.");
    pickle
}

#[test]
fn the_maps_between_vocabularies_have_their_types_and_values() {
    let file = std::fs::read(FIXTURE).unwrap();
    let tensors = BTreeMap::from_iter(list_tensors(&file).unwrap());
    let stored = |name: &str| {
        let info = &tensors[name];
        (info.dtype, file[info.data_offsets.0..info.data_offsets.1].to_vec())
    };
    // The drafter has the first 134 even ids of 320.
    assert_eq!(stored("d2t"), (Dtype::I64, Vec::from_iter((0..134_i64).flat_map(i64::to_le_bytes))));
    assert_eq!(stored("t2d"), (Dtype::BOOL, Vec::from_iter((0..320).map(|id| u8::from(id % 2 == 0 && id < 268)))));
}

#[test]
fn a_view_starts_at_its_offset_and_may_end_with_its_storage() {
    let file = with_storage(&one_tensor(6, &[2, 1, 3], &[3, 99, 1]));
    let (name, info) = list_tensors(&file).unwrap().remove(0);
    assert_eq!((name.as_str(), info.dtype, info.shape), ("w", Dtype::F32, vec![2, 1, 3]));
    assert_eq!(file[info.data_offsets.0..info.data_offsets.1].to_vec(), Vec::from_iter(24..48_u8));
}

#[test]
fn a_file_that_is_not_plain_tensors_is_refused_with_its_cause() {
    let plain = one_tensor(0, &[4, 3], &[3, 1]);
    // Each tuple holds the one before it twice, which a reader that copies or recurses wouldn't survive.
    let doubling = [&b"\x80\x02)"[..], &b"q\0h\0\x86".repeat(100_000)[..], &b"."[..]].concat();
    for (file, cause) in [
        (with_storage(&one_tensor(7, &[2, 3], &[3, 1])), "w: it goes past the end of its storage"),
        (with_storage(&one_tensor(i64::MAX, &[1], &[1])), "w: it goes past the end of its storage"),
        (with_storage(&one_tensor(0, &[1 << 62], &[1])), "w: it goes past the end of its storage"),
        (with_storage(&one_tensor(0, &[1 << 32, 1 << 32], &[1 << 32, 1])), "w: its shape is empty or too large"),
        (with_storage(&one_tensor(0, &[3, 4], &[1, 3])), "w: it is not contiguous"),
        (with_storage(&one_tensor(0, &[4, 3], &[0, 1])), "w: it is not contiguous"),
        (with_storage(&one_tensor(0, &[4, 3], &[1])), "w: it is not a plain tensor"),
        (with_storage(&one_tensor(-1, &[1], &[1])), "its pickle is damaged"),
        (with_storage(&plain[..plain.len() - 1]), "its pickle is damaged"),
        (with_storage(b"\x80\x02cfractions\nFraction\n)R."), "names fractions.Fraction, but no pickle is run"),
        (with_storage(b"\x80\x02}X\x01\0\0\0w}s."), "not a dict of tensors"),
        (with_storage(&doubling), "not a dict of tensors"),
        (with_storage(b"\x80\x04}."), "protocol 4"),
        (archive(&[("data.pkl", &plain[..])]), "w: its storage is missing"),
        (archive(&[("data.pkl", &plain[..]), ("byteorder", &b"big"[..])]), "not little-endian"),
        (archive(&[("version", &b"3"[..])]), "has no data.pkl"),
        (plain.clone(), "not a whole file of PyTorch 1.6 or later"),
    ] {
        let message = list_tensors(&file).unwrap_err();
        assert!(message.contains(cause), "{message} lacks {cause}");
    }
}

#[test]
fn whatever_byte_is_damaged_each_tensor_lies_within_the_file() {
    let mut file = std::fs::read(FIXTURE).unwrap();
    let mut refusals = 0;
    // The pickle comes first, and the archive's directory last.
    for place in (0..2500).chain(file.len() - 1000..file.len()) {
        for bits in [0x01, 0x80, 0xff] {
            file[place] ^= bits;
            let listed = list_tensors(&file);
            refusals += usize::from(listed.is_err());
            for (_, info) in listed.unwrap_or_default() {
                let bytes = info.shape.iter().product::<usize>() * info.dtype.bitsize() / 8;
                assert_eq!(file[info.data_offsets.0..info.data_offsets.1].len(), bytes);
            }
            file[place] ^= bits;
        }
    }
    assert!(refusals > 1000, "{refusals}");
}
