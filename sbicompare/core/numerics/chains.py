"""Rank-normalised split R-hat and ESS (Vehtari et al., Bayesian Analysis 16, 2021).

Inputs are [..., chains, draws], so that thousands of posteriors are checked in one call.
"""

import math

import torch
from scipy import stats
from torch import Tensor


def _split_chains(chains: Tensor) -> Tensor:
    half = chains.shape[-1] // 2
    return torch.cat([chains[..., :half], chains[..., -half:]], -2)


def _compute_normal_scores(chains: Tensor) -> Tensor:
    pooled = chains.flatten(-2)
    ranks = torch.from_numpy(stats.rankdata(pooled.numpy(), axis=-1)).double()
    return torch.special.ndtri((ranks - 0.375) / (pooled.shape[-1] + 0.25)).reshape(chains.shape)


def _compute_variances(chains: Tensor) -> tuple[Tensor, Tensor]:
    draw_count = chains.shape[-1]
    within = chains.var(-1).mean(-1)
    return within, within * (draw_count - 1) / draw_count + chains.mean(-1).var(-1)


def compute_r_hat(chains: Tensor) -> Tensor:
    """[...]: the larger of the R-hats of the ranks and of the folded ranks, for chains [..., chains, draws]."""
    halves = _split_chains(chains)
    median = halves.flatten(-2).quantile(0.5, dim=-1)[..., None, None]
    ratios = []
    for values in (halves, (halves - median).abs()):
        within, total = _compute_variances(_compute_normal_scores(values))
        ratios.append((total / within).sqrt())
    return torch.maximum(*ratios).nan_to_num(math.inf, math.inf)


def compute_bulk_ess(chains: Tensor) -> Tensor:
    """[...]: the ESS of the ranks of chains [..., chains, draws], by Geyer's initial monotone sequence."""
    scores = _compute_normal_scores(_split_chains(chains))
    chain_count, draw_count = scores.shape[-2:]
    within, total = _compute_variances(scores)
    spectrum = torch.fft.rfft(scores - scores.mean(-1, keepdim=True), 2 * draw_count).abs().square()
    covariance = torch.fft.irfft(spectrum.mean(-2))[..., :draw_count] / draw_count
    correlation = 1 - (within[..., None] - covariance) / total[..., None]
    correlation[..., 0] = 1
    pairs = correlation[..., : draw_count - draw_count % 2].unflatten(-1, (-1, 2)).sum(-1)
    autocorrelation_time = 2 * pairs.cummin(-1).values.clamp(min=0).sum(-1) - 1
    return (chain_count * draw_count / autocorrelation_time.clamp(min=1)).nan_to_num(1.0)
