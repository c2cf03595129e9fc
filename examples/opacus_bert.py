"""Fine-tunes the top of a BERT on labelled text, written for Opacus. Only its imports were changed.

    python examples/opacus_bert.py ROWS.csv --model google-bert/bert-base-cased

ROWS.csv has the columns text and label. The labels' names are treated as public.
"""

import argparse
import csv
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager

DELTA = 1e-5


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows")
    parser.add_argument("--model", required=True)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-rows", type=int, default=32, help="the most to run at once")
    parser.add_argument("--length", type=int, default=64, help="in tokens")
    parser.add_argument("--noise-multiplier", type=float, default=0.8)
    options = parser.parse_args(arguments)

    with Path(options.rows).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["label"] for row in rows})
    tokens = AutoTokenizer.from_pretrained(options.model)(
        [row["text"] for row in rows],
        padding="max_length",
        truncation=True,
        max_length=options.length,
        return_tensors="pt",
    )
    labels = torch.tensor([names.index(row["label"]) for row in rows])
    dataset = TensorDataset(tokens["input_ids"], tokens["attention_mask"], labels)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(names))
    model.to(device).train().base_model.requires_grad_(False)
    encoder = getattr(model.base_model, "encoder", None) or model.base_model.transformer
    encoder.layer[-1].requires_grad_(True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, eps=1e-6)

    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(dataset, options.batch_size, shuffle=True),
        noise_multiplier=options.noise_multiplier,
        max_grad_norm=0.1,
    )

    for epoch in range(1, options.epochs + 1):
        losses = []
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=options.max_rows, optimizer=optimizer
        ) as batches:
            for batch in batches:
                optimizer.zero_grad()
                ids, mask, labels = (each.to(device) for each in batch)
                loss, _ = model(input_ids=ids, attention_mask=mask, labels=labels)[:2]
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        print(f"Epoch {epoch}: training loss {sum(losses) / len(losses):.3f} (not private)")
    if options.noise_multiplier:
        print(f"ε = {engine.get_epsilon(DELTA):.2f} at δ = {DELTA}")
    return model, engine


if __name__ == "__main__":
    main()
