"""The papers' formulas in dense NumPy and SciPy, written without the library."""

import numpy as np
from scipy import optimize, special


class Quadratic:
    """Least squares on a sample, for the weights (w, b)."""

    def __init__(self, x, y):
        self.x = np.c_[x.double().cpu().numpy(), np.ones(len(x))]
        self.y = y.double().cpu().numpy()
        self.hessian = self.x.T @ self.x / len(self.x)

    def losses(self, w):
        return (self.x @ w - self.y) ** 2 / 2

    def gradients(self, w):
        return (self.x @ w - self.y)[:, None] * self.x

    def gradient(self, w):
        return self.gradients(w).mean(0)


def adaptive_scalar(gradients, sigma, c, beta):
    q, result = 0.0, []
    for g in [*gradients, gradients[0]]:
        result.append(sigma**2 * (1 + c * q) * np.eye(len(g)))
        q = beta * q + (1 - beta) * np.linalg.norm(g)
    return result


def adaptive_diagonal(gradients, sigma, beta, ridge):
    m, s, result = 0 * gradients[0], 0 * gradients[0], []
    for g in [*gradients, gradients[0]]:
        result.append(np.diag(sigma**2 * s + ridge))
        m, s = m + (1 - beta) * (g - m), beta * (s + (1 - beta) * (g - m) ** 2)
    return result


def adam_like(gradients, rho, beta, eps, ridge, power):
    v, result = 0 * gradients[0], []
    for g in [*gradients, gradients[0]]:
        result.append(np.diag(rho**2 * (np.sqrt(v) + eps) ** power + ridge))
        v = beta * v + (1 - beta) * g**2
    return result


def low_rank(gradients, rank, sigma, ridge):
    past = [gradients[max(0, t - rank) : t] for t in range(len(gradients) + 1)]
    return [ridge * np.eye(len(gradients[0])) + sigma**2 / rank * sum(np.outer(g, g) for g in gs) for gs in past]


def kl(covariance, reference):
    logdet = np.linalg.slogdet(reference)[1] - np.linalg.slogdet(covariance)[1]
    return (np.trace(np.linalg.solve(reference, covariance)) - len(covariance) + logdet) / 2


def cumulant(losses, lam):
    return special.logsumexp(lam * (losses.mean() - losses)) - np.log(len(losses))


def tilt(losses, mean_loss):
    return optimize.brentq(lambda lam: special.softmax(-lam * losses) @ losses - mean_loss, -1e7, 1e7, xtol=1e-14)


def abnormality(losses, mean_loss):
    if not losses.min() < mean_loss < losses.max():
        return np.copysign(np.inf, losses.mean() - mean_loss)
    lam, a = tilt(losses, mean_loss), losses.mean() - mean_loss
    return np.sign(a) * (lam * a - cumulant(losses, lam))


def log_p(losses, mean_loss, n):
    """Barndorff-Nielsen's tail with n·N/(n+N) samples."""
    size, lam = n * len(losses) / (n + len(losses)), tilt(losses, mean_loss)
    variance = special.softmax(-lam * losses) @ (losses - mean_loss) ** 2
    w, u = np.sqrt(2 * size * abs(abnormality(losses, mean_loss))), abs(lam) * np.sqrt(size * variance)
    return special.log_ndtr(-(w + np.log(u / w) / w))


def sub_gaussian(losses):
    """R by brute force."""
    grid = np.geomspace(1e-3, 1e2, 6000) / losses.std()
    return np.sqrt(max(losses.var(), *(2 * cumulant(losses, lam) / lam**2 for lam in np.r_[grid, -grid])))
