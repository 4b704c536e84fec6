"""`ortkv generate`"""

from typing import Any

import click

from ortkv._cli import options, terminal


@click.command("generate")
@click.argument("bundle")
@click.argument("prompt")
@click.option(
    "--pretrained",
    required=True,
    metavar="NAME",
    help="The hub name or folder that the bundle was made from, for its tokenizer and settings.",
)
@options.count("--tokens", default=60, show_default=True, help="The most new tokens.")
@options.count("--beams", help="Search with this many beams.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    metavar="T",
    help="Sample at this temperature, or with 0 take the likeliest. Default: the model's own.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For sampling.")
@click.option("--raw", is_flag=True, help="Leave out the model's chat template.")
@options.trust_remote_code
@options.opening
def command(
    bundle: str,
    prompt: str,
    pretrained: str,
    tokens: int,
    beams: int | None,
    temperature: float | None,
    seed: int,
    raw: bool,
    trust_remote_code: bool,
    opening: dict[str, Any],
) -> None:
    """Continue or answer a text, with transformers' generate on a language model's bundle."""
    import ortkv

    try:
        from ortkv import hf
    except ImportError as error:
        raise ortkv.Error(str(error)) from error
    import torch
    import transformers

    trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    model = hf.load(ortkv.Session(bundle, **opening), pretrained, **trust)
    if model.main_input_name != "input_ids":
        raise ortkv.Error(f"This model reads {model.main_input_name!r}. Use ortkv.hf in Python.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.removeprefix("hf:"), **trust)
    chats = bool(tokenizer.chat_template) and not raw
    if chats:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt", add_special_tokens=not chats).input_ids
    if not ids.numel():
        raise ortkv.Error("The prompt has no tokens.")
    settings: dict[str, Any] = {"num_beams": beams} if beams else {}
    if temperature is not None:
        settings |= {"do_sample": temperature > 0, "temperature": temperature or None}
    torch.manual_seed(seed)
    mask = torch.ones_like(ids)
    result = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **settings)[0]
    new = result if model.config.is_encoder_decoder else result[ids.shape[1] :]
    for line in tokenizer.decode(new, skip_special_tokens=True).split("\n"):
        terminal.say(line)
