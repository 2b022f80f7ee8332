"""Users' files to fixed-shape NumPy batches. Nothing here imports JAX, and nothing is unpickled.

    masked LM        read_documents → Tokenizer → split_documents → pack_sequences → mask_tokens
    texts and pairs  read_examples  → Tokenizer → encode_texts
    tagging          read_sentences → Tokenizer → tag_features, and back by entity_scores
    spans            read_questions → Tokenizer → span_features, and back by best_answers, answer_scores
    conversations    read_conversations → Tokenizer → ChatTemplate.dialogues
    graphs           read_graphs    → pack_size → pack_graphs
    large graphs     read_graphs    → Adjacency.of → Adjacency.sample

`text_task` says which of the first four a path holds. Text readers take a file or a folder and return a dict
of splits: `"train"`, and `"val"` and `"test"` where a folder has them. A file that cannot be read raises
`DataError`. `python_documents`, `community_graph`, `message_stream` and `toy_molecules` need no file.
"""

from ipujax.data.builtin import community_graph, message_stream, python_documents, toy_molecules
from ipujax.data.graphs.dataset import GraphPack, Graphs, PackSize, pack_graphs, pack_size
from ipujax.data.graphs.events import Events
from ipujax.data.graphs.neighbourhoods import Adjacency, Neighbourhoods
from ipujax.data.graphs.reader import read_graphs
from ipujax.data.text.conversations import Conversation, read_conversations
from ipujax.data.text.detection import text_task
from ipujax.data.text.documents import read_documents
from ipujax.data.text.entities import Sentence, entity_scores
from ipujax.data.text.examples import Examples, read_examples, read_pairs
from ipujax.data.text.rows import pack_sequences
from ipujax.data.text.sequences import encode_texts, mask_tokens, split_documents
from ipujax.data.text.spans import SpanFeatures, answer_scores, best_answers, span_features
from ipujax.data.text.squad import Question, read_questions
from ipujax.data.text.tagged import read_sentences
from ipujax.data.text.tagging import TagFeatures, tag_features
from ipujax.data.tokenizers.chat import ChatTemplate
from ipujax.data.tokenizers.tokenizer import Tokenizer
from ipujax.data.tokenizers.wordpiece import WordPiece
from ipujax.reading import DataError

__all__ = [
    "Adjacency",
    "ChatTemplate",
    "Conversation",
    "DataError",
    "Events",
    "Examples",
    "GraphPack",
    "Graphs",
    "Neighbourhoods",
    "PackSize",
    "Question",
    "Sentence",
    "SpanFeatures",
    "TagFeatures",
    "Tokenizer",
    "WordPiece",
    "answer_scores",
    "best_answers",
    "community_graph",
    "encode_texts",
    "entity_scores",
    "mask_tokens",
    "message_stream",
    "pack_graphs",
    "pack_sequences",
    "pack_size",
    "python_documents",
    "read_conversations",
    "read_documents",
    "read_examples",
    "read_graphs",
    "read_pairs",
    "read_questions",
    "read_sentences",
    "span_features",
    "split_documents",
    "tag_features",
    "text_task",
    "toy_molecules",
]
