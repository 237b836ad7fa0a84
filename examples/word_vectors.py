"""Train word vectors on the Python documentation that ships with the standard library.

Words that appear near each other are pulled together, and random pairs are pushed apart.
The same code runs on CuPy if there is a GPU, and on NumPy otherwise.
"""

import re
import time
from collections import Counter
from pydoc_data.topics import topics

import numpy as np

import arrayops as ao

WIDTH = 48  # of a word vector
WINDOW = 3  # words this close are neighbours
STEPS = 600
BATCH = 1024
LEARNING_RATE = 15.0
SHARPNESS = 3.0  # of the loss, as a function of the cosine
L1_PENALTY = 1e-6
MAX_GRADIENT_NORM = 0.1
QUERIES = ["integer", "exception", "loop", "module", "string"]


def choose_library():
    """The array library to train with, and the name of its device."""
    try:
        import cupy
    except ImportError:
        cupy = None
    if cupy and cupy.cuda.is_available():
        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        return cupy, f"{name} (CuPy)"
    return np, "CPU (NumPy)"


def read_corpus(rng):
    """The vocabulary, then neighbouring pairs of word ids to train on and to hold out."""
    # Topics quote each other, and a paragraph must not be on both sides of the split.
    texts = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    paragraphs = [re.findall(r"[a-z]{2,}", text.lower()) for text in sorted(texts)]
    counts = Counter(word for paragraph in paragraphs for word in paragraph)
    # The commonest words are next to everything, and rare ones give too little to learn from.
    words = [word for word, count in counts.most_common()[25:] if count >= 5]
    id_of = {word: index for index, word in enumerate(words)}

    train, held_out = [], []
    for paragraph in paragraphs:
        ids = [id_of[word] for word in paragraph if word in id_of]
        pairs = held_out if rng.random() < 0.1 else train
        for gap in range(1, WINDOW + 1):
            pairs += [(a, b) for a, b in zip(ids, ids[gap:], strict=False) if a != b]
    return words, np.array(train), np.array(held_out)


def loss_and_gradient(xp, table, ids):
    """`ids` has three rows: words, their neighbours and random words."""
    vectors = ao.embedding(table, ids)
    word, others = vectors[:1], vectors[1:]
    near, far = ao.cos_sim(word, others)
    margin = SHARPNESS * (far - near)
    loss = xp.logaddexp(0, margin).mean() + L1_PENALTY * ao.rowwise_sum(abs(table)).sum()

    slope = SHARPNESS / BATCH / (1 + xp.exp(-margin))
    d_vectors = xp.concatenate(ao.cos_sim_grad(word, others, xp.stack([-slope, slope])))
    return loss, ao.embedding_grad(table, ids, d_vectors) + ao.abs_grad(table, L1_PENALTY)


def train(xp, rng, word_count, pairs):
    table = xp.asarray(rng.normal(0, 0.1, (word_count, WIDTH)), dtype="float32")
    for step in range(1, STEPS + 1):
        batch = pairs[rng.integers(len(pairs), size=BATCH)]
        ids = np.stack([*batch.T, rng.integers(word_count, size=BATCH)])
        loss, gradient = loss_and_gradient(xp, table, ids)

        norm = xp.sqrt(ao.squared_l2_norm(gradient))
        table -= LEARNING_RATE * xp.minimum(1, MAX_GRADIENT_NORM / norm) * gradient
        table -= ao.colwise_sum(table) / word_count  # a direction that all words share says nothing
        if step == 1 or step % 100 == 0:
            print(f"step {step:3}/{STEPS}  loss {float(loss):.3f}", flush=True)
    return table


def nearest_words(table, words, query, count=6):
    scores = ao.cos_sim(table, ao.embedding(table, words.index(query)))
    ranked = (words[index] for index in (-scores).argsort()[: count + 1].tolist())
    return [word for word in ranked if word != query]


def share_ranked_right(table, rng, pairs):
    """How often a word is closer to its neighbour than to a random word."""
    vectors = ao.embedding(table, np.stack([*pairs.T, rng.integers(len(table), size=len(pairs))]))
    near, far = ao.cos_sim(vectors[:1], vectors[1:])
    return float((near > far).mean())


def main():
    xp, device = choose_library()
    rng = np.random.default_rng(0)
    words, pairs, held_out = read_corpus(rng)
    print(f"Device: {device}")
    print(f"{len(words):,} words, {len(pairs):,} pairs to train on, {len(held_out):,} held out")

    start = time.perf_counter()
    table = train(xp, rng, len(words), pairs)
    print(f"Trained in {time.perf_counter() - start:.1f} s\n")

    for query in QUERIES:
        print(f"{query:>10}: {', '.join(nearest_words(table, words, query))}")
    share = share_ranked_right(table, rng, held_out)
    print(f"\nA held-out neighbour outranks a random word {share:.1%} of the time (chance: 50%).")


if __name__ == "__main__":
    main()
