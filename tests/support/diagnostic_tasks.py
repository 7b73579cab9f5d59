"""Small models, data and training functions."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate


def blobs(size=60, features=6, classes=3):
    targets = torch.arange(size) % classes
    return 4 * F.one_hot(targets, features) + torch.randn(size, features), targets


def mlp(width=8, features=6, classes=3):
    return nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, classes))


def columns(data):
    if isinstance(data, TensorDataset):
        return data.tensors
    return default_collate([data[row] for row in range(len(data))])


def trainer(steps=20, rate=0.05):
    def train(model, data):
        inputs, targets, *_ = columns(data)
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    return train


def least_squares(model, data, ridge=0.0):
    inputs, targets = columns(data)
    gram = inputs.T @ inputs + ridge * torch.eye(inputs.shape[1])
    model.weight.data = torch.linalg.solve(gram, inputs.T @ targets).t().reshape_as(model.weight)


class Attention(nn.Module):
    """Has a tied weight, and one that its parent reads without calling its owner."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return self.head(self.attention(hidden, hidden, hidden)[0].mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 5, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


def tokens():
    inputs = torch.randint(5, (20, 3))
    return inputs, inputs[:, 0]
