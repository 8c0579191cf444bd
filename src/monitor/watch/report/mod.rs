//! One page with everything in it. It has no script and may load nothing, so that a name or a
//! command line could do no harm even if it were not escaped.

mod csv;
mod plot;

pub(crate) use csv::csv;

use super::findings::{WatchFindings, duration, rate};
use super::history::{Column, Footprint};
use super::verdict::LeakVerdict;
use crate::memory::human_bytes;
use plot::{AxisUnit, Plot};

pub(crate) fn page(findings: &WatchFindings) -> String {
    let (headline, subject) = (sentence(&findings.headline()), escape(&findings.subject));
    let mood = match findings.host {
        _ if findings.leaks() => "leak",
        LeakVerdict::NoLeak => "steady",
        _ => "unknown",
    };
    let remarks: String = findings
        .remarks()
        .iter()
        .map(|it| format!("<li>{}.</li>", escape(&sentence(it))))
        .collect();
    let (figures, plots, processes) = (figures(findings), plots(findings), processes(findings));
    let (csv, style) = (csv(&findings.history), include_str!("style.css"));
    let (link, csv) = (percent_encode(&csv), escape(&csv));
    let thinned = match findings.history.samples_per_row {
        1 => String::new(),
        many => format!(" Of every {many}, the highest is kept."),
    };
    let samples = findings.history.samples;
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{headline}: {subject}</title>
<style>{style}</style>
<main>
<p class="brand">steadygraph watch</p>
<h1 class="{mood}">{headline}</h1>
<p class="subject"><code>{subject}</code></p>
<ul>{remarks}</ul>
<dl>{figures}</dl>
{plots}
<h2>Processes</h2>
<div class="wide">{processes}</div>
<h2>Samples</h2>
<p>{samples} were taken.{thinned} <a download="samples.csv" href="data:text/csv;charset=utf-8,{link}">Download CSV</a></p>
<details><summary>Show CSV</summary><pre>{csv}</pre></details>
</main>
</html>
"#
    )
}

fn figures(findings: &WatchFindings) -> String {
    let history = &findings.history;
    let figures = [
        ("Peak held", Some(human_bytes(history.peak_held_bytes))),
        ("Peak with mapped files", Some(human_bytes(history.peak_bytes))),
        ("Peak on GPUs", (history.peak_gpu_bytes > 0).then(|| human_bytes(history.peak_gpu_bytes))),
        ("Time to the limit", findings.seconds_left().map(duration)),
        ("Restores", (findings.restores > 0).then(|| findings.restores.to_string())),
        ("Watched for", Some(duration(findings.seconds))),
    ];
    let figure = |(name, value): (&str, Option<String>)| {
        Some(format!("<div><dt>{name}</dt><dd>{}</dd></div>", value?))
    };
    figures.into_iter().filter_map(figure).collect()
}

fn plots(findings: &WatchFindings) -> String {
    let history = &findings.history;
    let small = |pick: fn(&Footprint) -> usize, unit| Plot {
        history,
        pick,
        unit,
        height: 150.0,
        trend: None,
        levels: Vec::new(),
    };
    let levels = [("limit", Some(findings.limit_bytes)), ("threshold", findings.threshold_bytes)];
    let levels = levels.into_iter().filter_map(|(name, bytes)| Some((name, bytes?))).collect();
    let plots = [
        (
            "Memory held",
            "Shared pages count once, and mapped files not at all.",
            Plot {
                height: 300.0,
                trend: findings.host.leak(),
                levels,
                ..small(|it| it.held_bytes, AxisUnit::Bytes)
            },
        ),
        (
            "GPU memory",
            "As the driver counts it.",
            Plot { trend: findings.gpu.leak(), ..small(|it| it.gpu_bytes, AxisUnit::Bytes) },
        ),
        (
            "Ledger",
            "What steadygraph's runtime holds. Growth that is not here is in other code.",
            small(|it| it.ledger_bytes, AxisUnit::Bytes),
        ),
        (
            "Restores",
            "By the processes that were running.",
            small(|it| it.restores, AxisUnit::Count),
        ),
    ];
    let section = |(title, caption, plot): &(&str, &str, Plot)| {
        let (svg, legend) = (plot.svg(title)?, plot.legend());
        Some(format!(
            "<h2>{title} <small>{caption}</small></h2>\n{svg}\n<p class=\"legend\">{legend}</p>\n"
        ))
    };
    plots.iter().filter_map(section).collect()
}

fn processes(findings: &WatchFindings) -> String {
    let row = |(index, column): (usize, &Column)| {
        let or_blank = |value: usize, show: fn(usize) -> String| {
            if value > 0 { show(value) } else { String::new() }
        };
        let cells = [
            human_bytes(column.peak_bytes),
            findings.leak_of(index).map(rate).unwrap_or_default(),
            or_blank(column.last.gpu_bytes, human_bytes),
            or_blank(column.last.ledger_bytes, human_bytes),
            or_blank(column.last.restores, |count| count.to_string()),
        ];
        (plot::key(index, column), cells, escape(&column.command_line))
    };
    let columns = findings.history.columns.iter().enumerate();
    let rows: Vec<_> = columns.filter(|(_, column)| column.peak_bytes > 0).map(row).collect();
    let line = |tag: &str, cells: &[&str]| -> String {
        let is_used = |&(at, _): &(usize, &&str)| rows.iter().any(|row| !row.1[at].is_empty());
        let used = cells.iter().enumerate().filter(is_used);
        used.map(|(_, cell)| format!(r#"<{tag} class="number">{cell}</{tag}>"#)).collect()
    };
    let head = line("th", &["Peak held", "Leak", "GPU", "Ledger", "Restores"]);
    let body = rows.iter().map(|(label, cells, command)| {
        let cells = line("td", &cells.each_ref().map(String::as_str));
        format!("<tr><th>{label}</th>{cells}<td><code>{command}</code></td></tr>\n")
    });
    let body: String = body.collect();
    format!("<table><thead><tr><th>Process</th>{head}<th>Command</th></tr></thead>\n{body}</table>")
}

fn sentence(text: &str) -> String {
    let mut text = text.to_owned();
    text.get_mut(..1).map(str::make_ascii_uppercase);
    text
}

fn escape(text: &str) -> String {
    let text = text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn percent_encode(text: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b",._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}
