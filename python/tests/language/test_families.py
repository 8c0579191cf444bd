"""Each family and each setting, against transformers."""

import json
import shutil

import pytest
import steadygraph as sg
import tokenizers
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
FAMILIES = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e3}}),
    ("mistral", {"sliding_window": None, "head_dim": 80}),
    ("mistral", {"sliding_window": 70}),
    ("mistral", {"sliding_window": 1}),
    ("qwen2", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1}),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    ("qwen3", {"head_dim": 256, "attention_bias": True, "intermediate_size": 700}),
    ("smollm3", {"num_hidden_layers": 4}),
    ("smollm3", WINDOW | {"no_rope_layers": [0, 1]}),
]


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_log_probabilities_are_transformers(random_model, load, error, family, settings, dtype):
    model = random_model(family, **settings)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    lm = load(model)
    matrices = sum(weight.nbytes for weight in model.parameters() if weight.ndim == 2)
    assert matrices <= lm.memory().committed_bytes < 1.5 * matrices + 20_000
    assert error(lm, model.float()) < 1e-4


def test_the_settings_of_transformers_4_mean_the_same(random_model, load, error):
    model = random_model(rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    old = {"rope_parameters": ..., "head_dim": ..., "rope_theta": 500, "rope_scaling": LLAMA3}
    assert error(load(model, old), model) < 1e-4
    for family, settings in [
        ("qwen2", {"max_window_layers": 1}),
        ("smollm3", {"num_hidden_layers": 4}),
    ]:
        model = random_model(family, **WINDOW, **settings)
        assert error(load(model, {"layer_types": ..., "no_rope_layers": ...}), model) < 1e-4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 4]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"vocab_size": ...}, "vocab_size"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"vocab_size": 10**7}, "embed_tokens"),
        ({"tie_word_embeddings": True}, "tied"),
    ],
)
def test_anything_else_is_refused_by_name(theirs, load, changes, words):
    with pytest.raises(sg.Error, match=words):
        load(theirs, changes)


def test_shards_load_and_ids_need_no_tokenizer(theirs, tmp_path, error):
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    lm = sg.LanguageModel(tmp_path)
    assert error(lm, theirs) < 1e-4
    assert lm.generate([[5, 6]], max_tokens=3)[0].text == ""
    with pytest.raises(sg.Error, match=r"tokenizer\.json"):
        lm.generate(["Hello"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same(folder, lm, tmp_path, encoding):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    chat = [[{"role": "user", "content": "Grüße"}]]
    assert sg.LanguageModel(copy).generate(chat, seed=1) == lm.generate(chat, seed=1)


def test_a_missing_model_names_the_cause(folder, tmp_path, program):
    for source, words in [
        (tmp_path / "absent", "is no folder"),
        (tmp_path, r"config\.json does not exist"),
        (folder / "config.json", "give the folder"),
    ]:
        with pytest.raises(sg.Error, match=words):
            sg.LanguageModel(source)
    text = "try: sg.LanguageModel('runs/absent')\nexcept FileNotFoundError as e: print(e)"
    assert "not cached" in program(text, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))


FEATURES = """\
{%- set ns = namespace(last=-1) %}
{%- for message in messages[::-1] %}
    {%- if ns.last < 0 and message.role == 'user' and not message.content.startswith('<') %}
        {%- set ns.last = messages|length - 1 - loop.index0 %}
    {%- endif %}
{%- endfor %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }} {{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{{ strftime_now("%Y") }} {{ ns.last }} {{ enable_thinking }} {{ none }} {{ [1, 'a'] }}
{% for message in messages %}
    {% if message.role == 'banned' %}{{ raise_exception('no such role') }}{% endif %}
    {% if message.role == 'assistant' %}
        {%- generation -%}
{{ message.content.split('</think>')[-1].lstrip('\\n') | trim }}{{ eos_token }}
        {% endgeneration %}
    {% continue %}
    {% endif %}
{{ message['role'].upper() + ': ' + message['content'] }}{{ 'name' in message }}
{% endfor %}
"""


def test_a_template_has_what_transformers_gives_it(folder, tokenizer, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text(FEATURES)
    lm = sg.LanguageModel(copy)
    chat = [
        {"role": "user", "content": "<b>Grüße</b> {{ 1 }}", "name": None},
        {"role": "assistant", "content": "<think>no</think>\n yes "},
        {"role": "user", "content": "And?"},
    ]
    tool = {"name": "ü<&>", "arguments": {"z": [1, 2.5, None], "a": {}}}
    for variables in [{}, {"tools": [tool], "enable_thinking": False}]:
        wanted = tokenizer.apply_chat_template(chat, chat_template=FEATURES, **variables)
        found = lm.encode(chat, chat_template_kwargs=variables)
        assert tokenizer.decode(found) == tokenizer.decode(wanted["input_ids"])
    with pytest.raises(sg.InputError, match="no such role"):
        lm.encode([{"role": "banned", "content": ""}])


def test_a_tokenizer_that_a_trainer_saved_neither_cuts_nor_pads(folder, lm, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    saved = json.loads((copy / "tokenizer.json").read_text())
    saved["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    (copy / "tokenizer.json").write_text(json.dumps(saved))
    assert sg.LanguageModel(copy).encode("more than four") == lm.encode("more than four")


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]
)
def test_a_tokenizer_like_llama_2s(random_model, tmp_path, family, settings):
    random_model(family).save_pretrained(tmp_path)
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    merges, normalizers = [("▁", "a"), ("▁", "b")], tokenizers.normalizers
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(tokens, range(8), strict=True)), merges)
    )
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.add_special_tokens(tokens[:3])
    inner.save(str(tmp_path / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    lm, wanted = sg.LanguageModel(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a</s>b", " a", "<s>a  b</s> a"):
        assert lm.encode(text) == wanted(text)["input_ids"], text


def test_smollm2_from_the_hub(logprobs):
    lm = sg.LanguageModel(SMOLLM2, threads=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = "In 2024,  12345 naïve cafés 🙂\n\n\tdidn't open: 3.14159"
    assert lm.encode(text) == tokenizer(text)["input_ids"]
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}],
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    completions = lm.generate(chats, max_tokens=12, temperature=0)
    assert "Paris" in completions[0].text
    for chat, one in zip(chats, completions, strict=True):
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        assert one.prompt_ids == wanted["input_ids"]
        assert one.text == tokenizer.decode(one.token_ids, skip_special_tokens=True)
        ids = one.prompt_ids + one.token_ids
        scores = lm.score([ids])[0]
        assert scores[-len(one.logprobs) :] == one.logprobs
        worst = (
            (torch.tensor(scores) - logprobs(model, ids)[range(len(scores)), ids[1:]]).abs().max()
        )
        print(f"largest difference: {worst:.2g}")
        assert worst < 1e-3
