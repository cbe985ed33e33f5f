"""The methods by name, as "module:class". Listing them imports nothing heavy."""

METHODS = {
    "prior": ("baseline:PriorBaseline", "ignores the data: the baseline"),
    "rejection-abc": ("abc.rejection:RejectionABC", "keeps the prior simulations nearest the data"),
    "smc-abc": ("abc.smc:SMCABC", "ABC in generations, with shrinking tolerances"),
    "mcmc-abc": ("abc.mcmc:MCMCABC", "ABC by Markov chains"),
    "synthetic-likelihood": ("abc.synthetic_likelihood:SyntheticLikelihood", "a normal likelihood of the summaries"),
    "npe": ("neural.npe:NPE", "neural posterior estimation"),
    "nle": ("neural.nle:NLE", "neural likelihood estimation"),
    "nre": ("neural.nre:NRE", "neural ratio estimation"),
    "snpe": ("neural.sequential:SNPE", "npe in rounds, from truncated priors"),
    "snle": ("neural.sequential:SNLE", "nle in rounds"),
    "snre": ("neural.sequential:SNRE", "nre in rounds"),
    "fmpe": ("neural.vector_fields:FMPE", "flow matching posterior estimation"),
    "npse": ("neural.vector_fields:NPSE", "neural posterior score estimation"),
    "npe-stock": ("neural.stock:StockNPE", "sbi's NPE, with its own training and defaults"),
    "nle-stock": ("neural.stock:StockNLE", "sbi's NLE, with its own training and defaults"),
    "nre-stock": ("neural.stock:StockNRE", "sbi's NRE, with its own training and defaults"),
    "bayesflow": ("external.bayesflow:BayesFlow", "BayesFlow's coupling flow, in its own environment"),
    "sbijax": ("external.sbijax:Sbijax", "sbijax's NPE, in its own environment"),
    "pyabc": ("external.pyabc:PyABC", "pyABC's ABC-SMC, in its own environment"),
    "pmmh": ("exact.pmmh:PMMH", "particle MCMC: exact, for state-space models"),
    "tempered-smc": ("exact.tempered_smc:TemperedSMC", "exact, for tractable likelihoods"),
}
COMPARED_BY_DEFAULT = ("prior", "rejection-abc", "smc-abc", "npe", "nle", "nre")
