//! Backward passes, at widths that reach the kernels which only they use.

use super::{CaseBuilder, Cases};
use crate::{Result, Value, Window, shape};

/// The gradients of a randomly weighted sum of `y`.
fn gradients(s: &mut CaseBuilder, y: Value, values: &[Value]) -> Result<Vec<Value>> {
    let shape = s.shape(y)?;
    let weights = s.floats(&shape);
    let loss = s.expr((y * weights).sum_all())?;
    Ok(s.gradients(loss, values)?.into_iter().flatten().collect())
}

fn channels_last(s: &mut CaseBuilder, [batch, channels, side]: [usize; 3]) -> Result<Value> {
    let batch = s.varying(batch);
    let x = s.floats(shape![&batch, side, side, channels]);
    s.transpose(x, &[0, 3, 1, 2])
}

pub(super) fn add_all(cases: &mut Cases) {
    for (input, outputs, kernel, stride) in [
        ([2, 26, 11], 35, 3, 1),
        ([3, 16, 8], 140, 3, 2),
        ([2, 230, 6], 33, 1, 2),
        ([1, 17, 15], 40, 1, 1),
        ([2, 3, 14], 34, 7, 2),
        ([0, 16, 4], 40, 3, 1),
        ([3, 4, 17], 5, 3, 1),
        ([2, 9, 33], 16, 1, 2),
        ([0, 4, 17], 5, 3, 1),
    ] {
        cases.add(format!("gradients of {outputs} filters of {kernel} on {input:?}"), |s| {
            let (x, weight) =
                (channels_last(s, input)?, s.floats(shape![outputs, input[1], kernel, kernel]));
            let (positive, window) =
                (s.relu(x)?, Window::new().stride(&[stride]).padding(&[kernel / 2]));
            let sums = s.conv(positive, weight, None, &window)?;
            let y = s.tanh(sums)?;
            gradients(s, y, &[x, weight])
        });
    }
    for input in [[3, 8, 9], [2, 64, 5], [2, 300, 3], [5, 3, 4], [1, 512, 2]] {
        cases.add(format!("gradients of a batch norm of {input:?}"), |s| {
            let x = channels_last(s, input)?;
            let [weight, bias, mean, variance] = [(); 4].map(|()| s.weight(&input[1..2]));
            let normed = s.batch_norm_in_training([x, weight, bias, mean, variance], 1e-3, 0.1)?;
            let y = s.add(normed, x)?;
            Ok([gradients(s, y, &[x, weight, bias])?, vec![y]].concat())
        });
    }
    for (input, kernel, window) in [
        ([3, 43, 9], 3, Window::new().stride(&[2]).padding(&[1])),
        ([2, 8, 7], 2, Window::new()),
        ([1, 33, 8], 3, Window::new().stride(&[1]).dilation(&[2]).padding(&[1])),
        ([2, 2, 9], 2, Window::new().stride(&[3])),
        ([0, 8, 4], 2, Window::new()),
    ] {
        cases.add(format!("the gradient of a max pool of {input:?}"), |s| {
            // Half of these are 0, so windows have ties.
            let x = channels_last(s, input)?;
            let tied = s.floor(x)?;
            let y = s.max_pool(tied, &[kernel], &window)?;
            gradients(s, y, &[tied])
        });
    }
    for (rows, widths) in [(1, [3, 70, 64, 1]), (13, [5, 67, 130, 2]), (40, [64, 32, 100, 4])] {
        cases.add(format!("gradients of {rows} row(s) through ReLU layers of {widths:?}"), |s| {
            let rows = s.varying(rows);
            let mut values = vec![s.floats(shape![&rows, widths[0]])];
            let mut y = values[0];
            for pair in widths.windows(2) {
                values.extend([s.floats(shape![pair[1], pair[0]]), s.weight(&pair[1..])]);
                let affine = s.linear(y, values[values.len() - 2], values.last().copied())?;
                y = s.relu(affine)?;
            }
            Ok([gradients(s, y, &values)?, vec![y]].concat())
        });
    }
    for (rows, depth, columns) in [(1, 40, 50), (200, 20, 135), (7, 260, 33)] {
        cases.add(format!("gradients of a layer of {rows} x {depth} x {columns}"), |s| {
            let rows = s.varying(rows);
            let (x, weight) = (s.floats(shape![&rows, depth]), s.floats(shape![columns, depth]));
            let bias = s.weight(&[columns]);
            let affine = s.linear(x, weight, Some(bias))?;
            let y = s.leaky_relu(affine, 0.9)?;
            gradients(s, y, &[x, weight, bias])
        });
    }
}
