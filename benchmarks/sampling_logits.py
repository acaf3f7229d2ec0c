"""Saves the logits that SmolLM2 samples from while it answers some questions.

python -m benchmarks.sampling_logits smollm2.npy
"""

import argparse

import numpy as np

import jquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "Plan a weekend in Lisbon.",
)
TOKENS = 32  # Rows per question.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the .npy file to write")
    out = parser.parse_args().out
    model = jquant.LanguageModel.from_pretrained(MODEL)
    rows = []
    for question in QUESTIONS:
        text = model.tokenizer.apply_chat_template([{"role": "user", "content": question}])
        prompt = model.tokenizer.encode(text, add_special_tokens=False)
        answer = model.generate(prompt, max_new_tokens=TOKENS, temperature=1.0, top_p=0.95)
        logits = model(np.array([[*prompt, *answer[:-1]]]))[0, len(prompt) - 1 :]
        rows.append(np.asarray(logits, np.float16))
    np.save(out, np.concatenate(rows))


if __name__ == "__main__":
    main()
