"""TRL's GRPO on our rollouts."""

import datasets
import peft
import pytest
import steadygraph as sg
import torch
import trl
from steadygraph.trl import Rollouts, rollout_func

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")


@pytest.fixture
def trainer_of(tokenizer, tmp_path):
    def make(model, prompts, rollouts, peft_config=None, **settings):
        def digits(completion_ids, **_):
            return [sum(map(str.isdigit, tokenizer.decode(ids))) / 8 for ids in completion_ids]

        config = trl.GRPOConfig(
            tmp_path,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=8,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        return trl.GRPOTrainer(
            model,
            digits,
            config,
            datasets.Dataset.from_dict({"prompt": prompts * 4}),
            processing_class=tokenizer,
            peft_config=peft_config,
            rollout_func=rollouts,
        )

    return make


@pytest.mark.parametrize("lora", [False, True])
def test_grpo_learns_to_write_digits(trainer_of, random_model, logprobs, lora):
    def checked(prompts, trainer):
        found = rollout_func(prompts, trainer)
        assert len(found["completion_ids"]) == len(prompts) == 32
        assert len({tuple(ids) for ids in found["completion_ids"]}) > 8 or trainer.state.global_step
        prompt, ids, ours = (found[key][-1] for key in ("prompt_ids", "completion_ids", "logprobs"))
        text = prompts[-1] if lora else f"user: {prompts[-1][0]['content']}\nassistant:"
        assert trainer.processing_class.decode(prompt, skip_special_tokens=True) == text
        wanted = logprobs(trainer.model, prompt + ids, 0.9)[len(prompt) - 1 :]
        assert (wanted[range(len(ids)), ids] - torch.tensor(ours)).abs().max() < 1e-3
        return found

    texts = ["Count:", "A number, please:"]
    prompts = texts if lora else [[{"role": "user", "content": text}] for text in texts]
    adapter = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    model = random_model(tie_word_embeddings=True)
    settings = {"max_steps": 40, "learning_rate": 1e-2, "temperature": 0.9}
    trainer = trainer_of(model, prompts, checked, adapter if lora else None, **settings)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert sum(rewards[-5:]) > 3 * sum(rewards[:5]), rewards


def test_a_small_adapter_on_bf16_is_kept_or_refused(trainer_of, random_model, logprobs):
    adapter = peft.LoraConfig(target_modules="all-linear")
    trainer = trainer_of(random_model().bfloat16(), ["a"], rollout_func, adapter)
    for name, factor in trainer.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(factor, 0, 3e-4)
    found = rollout_func(["Count:"], trainer)
    with pytest.raises(sg.ArgumentError, match='dtype="f32"'):
        Rollouts(dtype="bf16")(["Count:"], trainer)
    [prompt], [ids], [ours] = (found[key] for key in ("prompt_ids", "completion_ids", "logprobs"))
    # The cast to bf16 has rounded the rotary frequencies too, and a loaded model has exact ones.
    trainer.model.float().get_base_model().model.rotary_emb = random_model().model.rotary_emb
    wanted = logprobs(trainer.model, prompt + ids)[len(prompt) - 1 :]
    assert (wanted[range(len(ids)), ids] - torch.tensor(ours)).abs().max() < 5e-5


def test_a_setting_that_would_be_ignored_is_refused(trainer_of, random_model):
    trainer = trainer_of(random_model(), ["a"], rollout_func, repetition_penalty=1.2, max_steps=1)
    with pytest.raises(sg.ArgumentError, match="repetition_penalty"):
        trainer.train()
