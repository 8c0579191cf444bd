//! Well-formed ONNX files with any ops, shapes and attributes. Changing the bytes of a real file
//! mostly breaks its protobuf, and seldom reaches an op.

use crate::craft::onnx::{self, FLOAT, INT64, attribute, initializer, numbers};
use crate::craft::{field, number};
use std::sync::LazyLock;

/// A test holds the manual to the importer's list.
static OPS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let section = include_str!("../../docs/ops.md").split("## Supported ops\n\n").nth(1).unwrap();
    let list = section.split("\n\n").next().unwrap();
    list.split([',', '.', ' ', '\n']).filter(|op| !op.is_empty()).collect()
});

const INTS: &str = "allowzero antialias axis batch_dims blocksize ceil_mode count_include_pad \
    detect_negative dtype end exclude_outside exclusive fmod group hidden_size interleaved is_causal \
    k keepdims kv_num_heads layout left_window_size linear_before_reset new_axis \
    noop_with_empty_axes num_groups num_heads num_scan_inputs p q_num_heads qk_matmul_output_mode \
    reverse right_window_size rotary_embedding_dim sample_size select_last_index size start to \
    transA transB upper value_int";
const FLOATS: &str =
    "alpha beta cubic_coeff_a epsilon extrapolation_value high scale softcap value_float";
const LISTS: &str = "axes dilations kernel_shape output_padding output_shape pads perm \
    scan_input_axes scan_input_directions scan_output_axes scan_output_directions shape split strides \
    value_ints";
const TEXTS: &str = "auto_pad=SAME_UPPER auto_pad=SAME_LOWER auto_pad=VALID approximate=tanh \
    coordinate_transformation_mode=align_corners coordinate_transformation_mode=asymmetric \
    coordinate_transformation_mode=half_pixel_symmetric \
    coordinate_transformation_mode=tf_crop_and_resize direction=bidirectional direction=reverse \
    keep_aspect_ratio_policy=not_larger mode=CRD mode=cubic mode=edge mode=linear mode=reflect \
    mode=wrap nearest_mode=floor reduction=add reduction=max";
const LENGTHS: &str =
    "1 2 3 4 a b 1 2 c ? 0 6 8 64 4096 65536 2147483647 4294967296 281474976710656";
const EDGES: [i64; 12] = [
    64,
    255,
    4096,
    65536,
    1 << 24,
    (1 << 31) - 1,
    (1 << 32) - 1,
    1 << 32,
    1 << 48,
    1 << 62,
    i64::MAX,
    i64::MIN,
];
const FRACTIONS: [f32; 12] =
    [1.0, 2.0, 0.5, 0.0, -1.0, 3.0, 1.5, 1e-3, 1e-9, 1e9, f32::INFINITY, f32::NAN];

/// Once the choices run out, each is the first.
struct Maker<'a> {
    choices: &'a [u8],
    /// The values so far are `v0`, `v1` and so on.
    values: usize,
}

pub(crate) fn model(choices: &[u8]) -> Vec<u8> {
    let mut maker = Maker { choices, values: 0 };
    let opset = maker.pick(&[21, 13, 11, 24, 8]);
    onnx::model(opset, &maker.graph(0, true))
}

impl Maker<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.choices.split_off_first().map_or(0, |&choice| usize::from(choice) % count)
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    fn word(&mut self, words: &'static str) -> &'static str {
        words.split(' ').nth(self.below(words.split(' ').count())).unwrap()
    }

    fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    fn integer(&mut self) -> i64 {
        match self.below(8) {
            0..=5 => self.pick(&[1, 0, 2, -1, 3, 4, -2, 5, 6, 7, 8, 9, -3]),
            6 => self.pick(&EDGES),
            _ => self.pick(&EDGES).wrapping_neg(),
        }
    }

    fn new_value(&mut self) -> String {
        self.values += 1;
        format!("v{}", self.values - 1)
    }

    fn old_value(&mut self) -> String {
        format!("v{}", self.values.saturating_sub(1 + self.below(self.values.max(1))))
    }

    fn graph(&mut self, depth: usize, has_inputs: bool) -> Vec<u8> {
        let mut graph = Vec::new();
        for _ in 0..(1 + self.below(3)) * usize::from(has_inputs) {
            let (dtype, dims) =
                (self.pick(&[FLOAT, INT64, 9, 10, 2]), self.several(5, |m| m.word(LENGTHS)));
            graph.extend(onnx::input(&self.new_value(), dtype, &dims));
        }
        while !self.choices.is_empty() && (depth == 0 || self.below(3) > 0) {
            let op = self.pick(&OPS);
            let inputs = self.several(8, |maker| maker.operand(&mut graph));
            let attributes = self.several(5, |maker| maker.attribute(depth)).concat();
            let count = self.pick(&[1, 1, 1, 2, 3, 4]);
            let outputs: Vec<_> = (0..count).map(|_| self.new_value()).collect();
            graph.extend(onnx::node(op, &inputs, &outputs, &attributes));
        }
        for _ in 0..=self.below(2) {
            graph.extend(onnx::output(&self.old_value()));
        }
        graph
    }

    /// An earlier value, none, or a new initializer.
    fn operand(&mut self, graph: &mut Vec<u8>) -> String {
        let (dtype, dims) = match self.below(8) {
            0..=2 => return self.old_value(),
            3 => return String::new(),
            4 => (INT64, vec![self.below(9) as i64]),
            5 => (FLOAT, vec![self.below(9) as i64]),
            6 => (INT64, self.several(3, |maker| maker.below(4) as i64)),
            _ => (FLOAT, self.several(5, |maker| maker.below(5) as i64)),
        };
        let element = |maker: &mut Self| match dtype {
            INT64 => maker.integer().to_le_bytes().to_vec(),
            _ => maker.pick(&FRACTIONS).to_le_bytes().to_vec(),
        };
        let count = dims.iter().product::<i64>() as usize;
        let chosen: Vec<_> = (0..count.min(8)).map(|_| element(self)).collect();
        let data: Vec<u8> = chosen.iter().cycle().take(count).flatten().copied().collect();
        let name = self.new_value();
        graph.extend(initializer(&name, dtype, &dims, &field(9, data)));
        name
    }

    fn attribute(&mut self, depth: usize) -> Vec<u8> {
        match self.below(7) {
            0 => attribute(self.word(INTS), &number(3, self.integer())),
            1 => attribute(self.word(LISTS), &numbers(8, &self.several(6, Self::integer))),
            2 => {
                let (name, value) = (self.word(FLOATS), self.pick(&FRACTIONS).to_le_bytes());
                attribute(name, &[&[2 << 3 | 5], &value[..]].concat())
            }
            3 => {
                let (name, text) = self.word(TEXTS).split_once('=').unwrap();
                attribute(name, &field(4, text))
            }
            4 if depth < 3 => attribute("body", &field(6, self.graph(depth + 1, true))),
            5 if depth < 3 => ["then_branch", "else_branch"]
                .map(|name| attribute(name, &field(6, self.graph(depth + 1, false))))
                .concat(),
            _ => attribute(
                "equation",
                &field(4, self.several(9, |m| m.word("i j k , -> ...")).concat()),
            ),
        }
    }
}
