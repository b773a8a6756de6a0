"""Chat templates with the traits of stock ones, a tokenizer for them, and conversations."""

import random

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from relit.lit_modules import CausalLMModule
from tests.support.tiny_causal import LLAMA as _LLAMA
from tests.support.tiny_causal import WORDS

SPECIAL = ["<eos>", "<bos>", "<turn>", "<end>", "<final>", "<call>", "<bot>"]
END = SPECIAL.index("<end>")
# Bytes, the special tokens, and one merge: that of a header's newline with an answer's space.
VOCABULARY = len(SPECIAL) + 257
LLAMA = _LLAMA | {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "bos_token_id": 1}

_PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def _template(turn="{{ m.content }}<end>", before="", after=_PROMPT):
    loop = "{% for m in messages %}<turn>{{ m.role }}\n" + turn + "{{ '\\n' }}{% endfor %}"
    return "{{ bos_token }}" + before + loop + after


# A newline follows the end-of-turn token, which is not the tokenizer's end token.
PLAIN = _template()
# Only the latest answer keeps its reasoning, as in Qwen3.
THINKING = _template(
    "{% if m.role == 'assistant' and loop.last %}[think]{% endif %}{{ m.content }}<end>"
)
# The latest answer has another end token, as in gpt-oss.
FINAL_TOKEN = _template(
    "{{ m.content }}{{ '<final>' if m.role == 'assistant' and loop.last else '<end>' }}"
)
# The whole text ends with the tokenizer's end token, and a header swallows spaces, as in Phi-3.
CLOSING = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else m.role + ': ' }}"
    "{{ m.content }}<end>{% endfor %}{{ '<bot>' if add_generation_prompt else eos_token }}"
)
# The generation prompt has more than an answer's header, as in DeepSeek's.
LONGER_PROMPT = _template(after=_PROMPT.replace("\n", "\n[think]"))
DATED = _template(before="{{ strftime_now('%-d %b %Y') if strftime_now is defined }}")
TOOLS = _template(
    "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<call>' if m.tool_calls else '<end>' }}",
    before="{{ tools | tojson if tools }}",
)


def tokenizer(template=PLAIN):
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĠ"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("Ċ", "Ġ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(t, rstrip=t == "<bot>", special=True) for t in SPECIAL])
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, add_bos_token=True, **named
    )


def module(config=LLAMA, template=PLAIN, **options):
    torch.manual_seed(0)
    return CausalLMModule(config, **{"tokenizer": tokenizer(template)} | options)


def turns(*texts):
    """The user's and the assistant's, in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def conversations(count, seed=0):
    """Records of one to three exchanges, of uneven lengths."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    return [
        {"messages": turns(*(text() for _ in range(2 * rng.randint(1, 3))))} for _ in range(count)
    ]
