import json
import os
import subprocess
import sys
import textwrap

import pytest
import steadygraph as sg
import tokenizers
import torch
import transformers

SMALL = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_model(family="llama", seed=0, **settings):
    """Its norms and biases are random too, and its logits are far from uniform."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        spread = 1.5 / weight.shape[1] ** 0.5 if weight.ndim == 2 else 0.2
        torch.nn.init.normal_(weight, float("norm" in name), spread)
    return model.eval()


def make_tokenizer():
    """Each byte is a token, so that most characters beyond ASCII span several."""
    level = tokenizers.pre_tokenizers.ByteLevel
    tokens = ["<pad>", "<s>", "</s>", *sorted(level.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    inner.pre_tokenizer = level(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


@pytest.fixture
def random_model():
    return make_model


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def theirs():
    return make_model()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, theirs, tokenizer):
    path = tmp_path_factory.mktemp("llama")
    theirs.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def lm(folder):
    return sg.LanguageModel(folder, threads=1)


@pytest.fixture
def load(tmp_path):
    """Saves a model, changes its config.json, and loads it. A change to `...` removes a key."""

    def run(model, changes=None, **options):
        model.save_pretrained(tmp_path / "saved")
        path = tmp_path / "saved/config.json"
        config = json.loads(path.read_text()) | (changes or {})
        path.write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return sg.LanguageModel(tmp_path / "saved", **options)

    return run


@pytest.fixture
def logprobs():
    """transformers' log-probabilities of every token after each position."""

    @torch.no_grad()
    def run(model, ids, temperature=1.0):
        return (model(torch.tensor([ids])).logits[0].double() / temperature).log_softmax(-1)

    return run


@pytest.fixture
def error(logprobs):
    """The largest difference between `score` and transformers, over a random sequence."""

    def run(lm, model, length=150):
        ids = torch.randint(300, (length,), generator=torch.Generator().manual_seed(1)).tolist()
        wanted = logprobs(model, ids)[range(length - 1), ids[1:]]
        return (torch.tensor(lm.score([ids])[0]) - wanted).abs().max().item()

    return run


@pytest.fixture
def program(folder):
    """Runs a program that has `sg` and `FOLDER`, so that a deadlock is only a failure."""

    def run(text, *arguments, **variables):
        head = f"import sys, steadygraph as sg\nFOLDER = {str(folder)!r}\n"
        done = subprocess.run(
            [sys.executable, "-c", head + textwrap.dedent(text), *map(str, arguments)],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
