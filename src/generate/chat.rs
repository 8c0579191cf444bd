//! Conversations, and the Jinja template that turns one into a prompt as transformers does.

use super::folder::{self, Folder};
use crate::error::{Result, ensure, error};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;

/// Messages for a model's chat template, which adds the start of the assistant's reply.
///
/// ```
/// use serde_json::json;
/// use steadygraph::generate::Chat;
///
/// let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]);
/// let chat = Chat::new(messages).variable("enable_thinking", false);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Chat {
    variables: BTreeMap<String, Value>,
}

impl Chat {
    /// Takes anything that serialises as a list of objects, each with a `role` and its `content`.
    pub fn new(messages: impl Serialize) -> Self {
        Self { variables: BTreeMap::new() }.variable("messages", messages)
    }

    /// A conversation of one message from the user.
    pub fn user(content: &str) -> Self {
        Self::new([BTreeMap::from([("role", "user"), ("content", content)])])
    }

    /// Gives the template a further variable, such as `tools` or `enable_thinking`.
    pub fn variable(mut self, name: &str, value: impl Serialize) -> Self {
        self.variables.insert(name.into(), Value::from(Serde(value)));
        self
    }

    /// Reads a JSON object of variables, `messages` among them. Objects keep the order of their keys.
    #[doc(hidden)]
    pub fn from_json(json: &str) -> Result<Self> {
        let variables =
            serde_json::from_str(json).map_err(|cause| error!(InvalidInput, "{cause}"))?;
        Ok(Self { variables })
    }

    fn messages(&self) -> Result<Value> {
        let messages = self.variables.get("messages").filter(|it| it.kind() == ValueKind::Seq);
        let messages = messages.and_then(|messages| messages.try_iter().ok());
        let messages = messages.into_iter().flatten().enumerate().map(|(index, message)| {
            plain_message(&message).map_err(|cause| cause.context(format_args!("message {index}")))
        });
        let messages: Vec<Value> = messages.collect::<Result<_>>()?;
        ensure!(!messages.is_empty(), InvalidInput, "a chat needs a list of at least one message");
        Ok(Value::from_iter(messages))
    }
}

/// A message as templates expect it: with no `null`, and with its content as one string.
fn plain_message(message: &Value) -> Result<Value> {
    let field = |object: &Value, key: &str| object.get_attr(key).unwrap_or_default();
    let has_role = message.kind() == ValueKind::Map && field(message, "role").as_str().is_some();
    ensure!(has_role, InvalidInput, "it must be an object with a `role`");
    let content = field(message, "content");
    let content = match content.kind() {
        ValueKind::String => content,
        ValueKind::None | ValueKind::Undefined if field(message, "tool_calls").is_true() => {
            Value::from(())
        }
        ValueKind::Seq => {
            let parts = content.try_iter().into_iter().flatten();
            let texts = parts.map(|part| field(&part, "text").as_str().map(String::from));
            let texts: Option<Vec<String>> = texts.collect();
            texts
                .ok_or_else(|| error!(Unsupported, "its `content` has a part that is not text"))?
                .join("\n")
                .into()
        }
        _ => return Err(error!(InvalidInput, "its `content` must be text")),
    };
    let pairs = message.try_iter().into_iter().flatten().map(|key| match key.as_str() {
        Some("content") => (key, content.clone()),
        _ => (key.clone(), message.get_item(&key).unwrap_or_default()),
    });
    Ok(Value::from_pairs(pairs.filter(|(_, value)| !value.is_none())))
}

pub(super) struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub(super) fn load(folder: &Folder) -> Result<Self> {
        /// A template comes with a download, so its work is bounded.
        const FUEL: u64 = 50_000_000;
        type Object = serde_json::Map<String, serde_json::Value>;
        let mut settings: Object = folder.json(folder::SPECIAL_TOKENS)?.unwrap_or_default();
        settings.extend(folder.json::<Object>(folder::TOKENIZER_CONFIG)?.unwrap_or_default());
        let inline = settings.get("chat_template").and_then(|template| {
            let named =
                template.as_array().into_iter().flatten().find(|it| it["name"] == "default");
            named.map_or(template, |named| &named["template"]).as_str().map(String::from)
        });
        let source = folder.text(folder::CHAT_TEMPLATE)?.or(inline).ok_or_else(|| {
            error!(Unsupported, "the model has no chat template; give the prompt as text or ids")
        })?;
        let mut environment = Environment::new();
        for (name, token) in settings.iter().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(text) = token.as_str().or(token["content"].as_str()) {
                environment.add_global(name.clone(), text);
            }
        }
        environment.add_global("add_generation_prompt", true);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        environment.add_filter("tojson", to_json);
        environment.add_function("strftime_now", strftime_now);
        environment
            .add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let compiled = syntax.and_then(|syntax| {
            environment.set_syntax(syntax);
            environment.add_template_owned("chat", plain_jinja(&source))
        });
        compiled.map_err(|cause| error!(Unsupported, "the model's chat template: {cause}"))?;
        Ok(Self(environment))
    }

    pub(super) fn render(&self, chat: &Chat) -> Result<String> {
        let mut variables = chat.variables.clone();
        variables.insert("messages".into(), chat.messages()?);
        let rendered =
            self.0.get_template("chat").and_then(|it| it.render(Value::from_pairs(variables)));
        rendered.map_err(|cause| {
            error!(InvalidInput, "the chat template refuses the messages: {cause}")
        })
    }
}

/// Jinja reads every line ending as `\n`. transformers adds a block, `generation`, that only marks text.
fn plain_jinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let plain =
        |tag: &str| match tag.split("%}").next().map(|inside| inside.trim_matches([' ', '-', '+']))
        {
            Some("generation") => tag.replacen("generation", "if true", 1),
            Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
            _ => tag.into(),
        };
    source.split_inclusive("{%").map(plain).collect()
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map(|()| text).map_err(invalid)
}

/// Python's `json.dumps`, whose spaces end up in the prompt.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    struct Spaced;
    impl Formatter for Spaced {
        fn begin_array_value<W: ?Sized + io::Write>(
            &mut self,
            to: &mut W,
            is_first: bool,
        ) -> io::Result<()> {
            to.write_all(if is_first { b"" } else { b", " })
        }

        fn begin_object_key<W: ?Sized + io::Write>(
            &mut self,
            to: &mut W,
            is_first: bool,
        ) -> io::Result<()> {
            self.begin_array_value(to, is_first)
        }

        fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
            to.write_all(b": ")
        }
    }
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("`tojson` does not support `ensure_ascii`"));
    }
    options.assert_all_used()?;
    let mut bytes = Vec::new();
    let written = match indent.map(|width| vec![b' '; width.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(invalid).and_then(|()| String::from_utf8(bytes).map_err(invalid))
}
