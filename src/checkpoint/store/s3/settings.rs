//! Making a bucket's client from our defaults and the user's `AWS_` variables.

use super::transport::Transport;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{BackoffConfig, ClientConfigKey as Key, ClientOptions, RetryConfig};
use reqwest::{Certificate, ClientBuilder, NoProxy, Proxy};
use std::error::Error;
use std::ffi::OsString;
use std::fmt::Display;
use std::time::Duration;

const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A retry carries the first try's signature, which S3 accepts for 15 minutes.
const RETRY_WINDOW: Duration = Duration::from_secs(14 * 60);

pub(super) fn connect(
    bucket: &str,
    variables: &[(OsString, OsString)],
) -> object_store::Result<AmazonS3> {
    // There are few retries, since a follower has its own and a caller should not be kept waiting.
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
    let mut builder = AmazonS3Builder::new()
        .with_retry(RetryConfig { backoff, max_retries: 4, retry_timeout: RETRY_WINDOW })
        .with_client_options(ClientOptions::new().with_timeout_disabled())
        .with_http_connector(Connector)
        // Keys are removed one at a time, and not every store has `DeleteObjects`.
        .with_disable_bulk_delete(true);
    // `from_env` does the same, but cannot start from other defaults.
    for (name, value) in variables {
        let key = name.to_str().and_then(|name| name.to_ascii_lowercase().parse().ok());
        if let Some((key, value)) = key.zip(value.to_str()) {
            builder = builder.with_config(key, value);
        }
    }
    // As for AWS's own tools, naming a plain endpoint is consent enough.
    let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    let endpoint = endpoints.iter().find_map(|key| builder.get_config_value(key));
    if endpoint.is_some_and(|url| url.starts_with("http://"))
        && variables.iter().all(|(name, _)| name != "AWS_ALLOW_HTTP")
    {
        builder = builder.with_allow_http(true);
    }
    builder.with_bucket_name(bucket).build()
}

/// `object_store` does not expose the HTTP client that it would make, so this makes an equivalent.
#[derive(Debug)]
struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let failed = |source| object_store::Error::Generic { store: "S3", source };
        transport(options).map(HttpClient::new).map_err(failed)
    }
}

fn transport(options: &ClientOptions) -> Result<Transport, Box<dyn Error + Send + Sync>> {
    let text = |key| options.get_config_value(&key);
    let duration = |key| parsed(options, key, humantime::parse_duration);
    let is_on = |key| parsed(options, key, parse_flag).map(Option::unwrap_or_default);
    let (total, connect) = (duration(Key::Timeout)?, duration(Key::ConnectTimeout)?);
    // Our default must not cut a request off before a limit that the user has set.
    let default = STALL_TIMEOUT.max(connect.unwrap_or_default());
    let stall_timeout = duration(Key::ReadTimeout)?.or(total).unwrap_or(default);

    let agent = concat!("steadygraph/", env!("CARGO_PKG_VERSION"));
    let mut builder = ClientBuilder::new()
        .user_agent(text(Key::UserAgent).as_deref().unwrap_or(agent))
        .https_only(!is_on(Key::AllowHttp)?)
        .danger_accept_invalid_certs(is_on(Key::AllowInvalidCertificates)?)
        .http2_keep_alive_interval(duration(Key::Http2KeepAliveInterval)?)
        .http2_keep_alive_while_idle(is_on(Key::Http2KeepAliveWhileIdle)?)
        .http2_max_frame_size(parsed(options, Key::Http2MaxFrameSize, str::parse::<u32>)?)
        // Another crate may turn decompression on, and it would falsify lengths and ranges.
        .no_gzip()
        .no_brotli()
        .no_zstd()
        .no_deflate();
    builder = total.into_iter().fold(builder, ClientBuilder::timeout);
    builder = connect.into_iter().fold(builder, ClientBuilder::connect_timeout);
    if let Some(timeout) = duration(Key::PoolIdleTimeout)? {
        builder = builder.pool_idle_timeout(timeout);
    }
    if let Some(count) = parsed(options, Key::PoolMaxIdlePerHost, str::parse)? {
        builder = builder.pool_max_idle_per_host(count);
    }
    if let Some(timeout) = duration(Key::Http2KeepAliveTimeout)? {
        builder = builder.http2_keep_alive_timeout(timeout);
    }
    if is_on(Key::Http2Only)? {
        builder = builder.http2_prior_knowledge();
    } else if is_on(Key::Http1Only)? {
        builder = builder.http1_only();
    }
    if let Some(url) = text(Key::ProxyUrl) {
        let excludes = text(Key::ProxyExcludes).and_then(|hosts| NoProxy::from_string(&hosts));
        let authority =
            text(Key::ProxyCaCertificate).map(|pem| Certificate::from_pem(pem.as_ref()));
        builder = builder
            .proxy(Proxy::all(url)?.no_proxy(excludes))
            .tls_certs_merge(authority.transpose()?);
    }
    if is_on(Key::NoSystemCertificates)? {
        builder = builder.tls_certs_only([]);
    }
    Ok(Transport { client: builder.build()?, stall_timeout })
}

fn parsed<T, E: Display>(
    options: &ClientOptions,
    key: Key,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, String> {
    let Some(text) = options.get_config_value(&key) else { return Ok(None) };
    let name = key.as_ref().to_ascii_uppercase();
    parse(&text).map(Some).map_err(|cause| format!("AWS_{name} is `{text}`: {cause}"))
}

fn parse_flag(text: &str) -> Result<bool, &'static str> {
    match &*text.to_ascii_lowercase() {
        "true" | "1" | "on" | "yes" | "y" => Ok(true),
        "false" | "0" | "off" | "no" | "n" => Ok(false),
        _ => Err("expected `true` or `false`"),
    }
}
