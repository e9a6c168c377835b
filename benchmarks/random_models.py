"""Models with random weights and problems of random words, for benchmarks that must run without the Hub."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

# Layers, hidden size, inner size, heads, key heads and vocabulary.
SHAPES = {
    "qwen2.5-0.5b": (24, 896, 4864, 14, 2, 151_936),
    "qwen2.5-1.5b": (28, 1536, 8960, 12, 2, 151_936),
    "3.6b": (43, 2048, 11008, 16, 2, 151_936),
    "small": (2, 64, 256, 2, 1, 150_000),
    "tiny": (2, 64, 128, 2, 1, 200),
}


def save_random_model(shape: str, folder: Path) -> str:
    """Llama's layers, which are Qwen2.5's without three biases. The small one has no end token."""
    layers, hidden, inner, heads, key_heads, vocabulary = SHAPES[shape]
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token=None if shape == "small" else "w0"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_questions(count: int, words: int) -> list[str]:
    generator = random.Random(0)
    lengths = (generator.randrange(words // 2, 3 * words // 2) for _ in range(count))
    return [" ".join(f"w{generator.randrange(1, 200)}" for _ in range(length)) for length in lengths]


def save_questions(questions: list[str], file: Path) -> Path:
    file.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
    return file
