//! The samples, with a line for each process in each.

use crate::monitor::watch::history::{Footprint, MemoryHistory};

pub(crate) fn csv(history: &MemoryHistory) -> String {
    let mut text =
        String::from("seconds,pid,name,held_bytes,file_bytes,gpu_bytes,ledger_bytes,restores\n");
    let names: Vec<String> = history.columns.iter().map(|column| text_cell(&column.name)).collect();
    for row in &history.rows {
        for ((column, name), sample) in history.columns.iter().zip(&names).zip(row.by_column) {
            let Footprint { held_bytes, file_bytes, gpu_bytes, ledger_bytes, restores } = sample;
            if sample != Footprint::default() {
                text += &format!(
                    "{:.3},{},{name},{held_bytes},{file_bytes},{gpu_bytes},{ledger_bytes},{restores}\n",
                    row.seconds, column.id
                );
            }
        }
    }
    text
}

/// A spreadsheet runs a cell that starts like a formula, even in quotes, but not after an apostrophe.
fn text_cell(text: &str) -> String {
    // Where the separator is a semicolon, a cell would start after each.
    let text = text.replace(|c: char| c.is_control() || c == ';', "\u{fffd}");
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::text_cell;

    #[test]
    fn no_name_becomes_a_formula_or_another_cell() {
        let cases = [
            ("python", r#""python""#),
            ("=1+1", r#""'=1+1""#),
            (" @SUM(A1)", r#""' @SUM(A1)""#),
            ("-bash", r#""'-bash""#),
            ("+a\",=b", r#""'+a"",=b""#),
            ("\t=a\n=b;=c", "\"\u{fffd}=a\u{fffd}=b\u{fffd}=c\""),
        ];
        cases.into_iter().for_each(|(name, cell)| assert_eq!(text_cell(name), cell));
    }
}
