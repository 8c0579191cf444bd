//! Formats that are known and not read, each with the line that converts it.

use super::SIGNATURE;
use super::limits::MOST_INDEX_BYTES;
use crate::checkpoint::read::window::Files;
use crate::error::{Error, Result, error};

pub(super) const TABLE_MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
pub(super) const FROM_TENSORFLOW: &str = "r = tf.train.load_checkpoint(path); \
    numpy.savez('weights.npz', **{k: r.get_tensor(k) for k in r.get_variable_to_shape_map()})";
const FROM_HDF5: &str = "f = h5py.File(path); names = []; f.visit(names.append); \
    numpy.savez('weights.npz', **{n: f[n] for n in names if isinstance(f[n], h5py.Dataset)})";
const FROM_GGUF: &str = "numpy.savez('weights.npz', **{t.name: gguf.dequantize(t.data, t.tensor_type) \
    for t in gguf.GGUFReader(path).tensors})";

pub(super) fn convertible(what: &str, python: &str) -> Error {
    error!(Unsupported, "it is {what}, which is not read; convert it in Python with\n  {python}")
}

pub(super) fn refusal(files: &mut Files<'_>, file: usize) -> Result<Error> {
    let length = files.length(file);
    let is_table = files.fetch(file, length - 8, 8)? == TABLE_MAGIC;
    let is_tar = length > 262 && files.fetch(file, 257, 5)? == b"ustar";
    Ok(match files.fetch(file, 0, SIGNATURE.min(length as usize))? {
        [0x89, b'H', b'D', b'F', ..] => convertible("an HDF5 file, as Keras writes", FROM_HDF5),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => convertible(
            "one NumPy array with no name",
            "numpy.savez('weights.npz', NAME=numpy.load(path))  # for a saved dict that you trust: **numpy.load(path, allow_pickle=True).item()",
        ),
        [b'G', b'G', b'U', b'F', ..] => convertible("a GGUF file", FROM_GGUF),
        [0x1f, 0x8b, ..] => {
            error!(Unsupported, "it is compressed with gzip; unpack it with `gunzip`")
        }
        start if start.starts_with(b"version https://git-lfs") => {
            error!(Unsupported, "it is a Git LFS pointer; fetch the file with `git lfs pull`")
        }
        [b'(', b'd', b'p', b'0' | b'1', b'\n', ..] | [b'}', b'q', 0 | 1, ..] => error!(
            Unsupported,
            "it is a pickle of protocol 0 or 1; save it again with `protocol=4`"
        ),
        _ if is_table => convertible("a checkpoint from before TensorFlow 1.0", FROM_TENSORFLOW),
        _ if is_tar => error!(Unsupported, "it is a tar archive; unpack it with `tar xf`"),
        [_, _, _, _, _, _, _, _, b'{', b'"', ..] => error!(
            Corrupt,
            "it is not a safetensors file, or its header is longer than the limit of \
             {MOST_INDEX_BYTES} bytes"
        ),
        _ => error!(
            Corrupt,
            "it is not a safetensors file, nor a checkpoint of another known format"
        ),
    })
}
