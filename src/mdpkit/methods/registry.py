"""The exact methods, by the names that `solve` takes."""

from mdpkit.methods import asynchronous, auto, enhanced, lp, modified, policy, value

METHODS = {
    "auto": auto.METHOD,
    "value": value.METHOD,
    "policy": policy.METHOD,
    "modified": modified.METHOD,
    "enhanced": enhanced.METHOD,
    "async": asynchronous.METHOD,
    "lp": lp.METHOD,
}
