"""Times W8A8 against bfloat16, alone and with `suffix`: SmolLM2-1.7B, one request at a time."""

from benchmarks import engines, work
from benchmarks.decoding import ROUNDS, decode_speed, methods
from tests.support.checkpoints import smol
from tests.support.quantized import quantized
from tests.support.references import tokenizer

# Kind of work -> (prompts, reply tokens). Quantization changes replies, so their length is fixed.
WORK = {"chat": (work.CHAT, 48), "edit": (work.EDIT, 64)}


def main() -> None:
    encode = tokenizer().encode
    int8 = quantized(smol("1.7B"), "ascend-dynamic")
    models = {"bfloat16": smol("1.7B"), "W8A8": int8, "W8A8, suffix": int8}
    specs = dict.fromkeys(models) | {"W8A8, suffix": methods("edit")["suffix"]}
    print("| Work | Weights | Tokens/s | Times bfloat16 | Decoding only |")
    print("|---" * 5 + "|")
    with engines.start(models, specs) as started:
        engines.run(started, [encode(work.FRESH[0])], max_tokens=12)  # warm-up
        for kind, (prompts, length) in WORK.items():
            encoded = list(map(encode, prompts))
            sampling = {"max_tokens": length, "ignore_eos": True}
            runs = [engines.run(started, encoded, **sampling) for _ in range(ROUNDS)]
            plain = [run["bfloat16"] for run in runs]
            for name in started:
                timings = [run[name] for run in runs]
                print(
                    f"| {kind} | {name} | {engines.speed(timings):.1f} "
                    f"| {engines.ratio(timings, plain)} "
                    f"| {decode_speed(timings) / decode_speed(plain):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
