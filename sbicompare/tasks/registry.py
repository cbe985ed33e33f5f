"""The built-in tasks by name, as "module:function". Listing them imports nothing heavy."""

EPIDEMICS = {
    "seit4l": ("epidemics:load_builtin_file", "1971 Tristan da Cunha influenza; immunity in four stages"),
    "seit4l-3": ("epidemics:load_builtin_file", "seit4l with three parameters fixed"),
    "seitl": ("epidemics:load_builtin_file", "the same outbreak; immunity in one stage"),
    "seit4l-surveillance": (
        "epidemics:build_surveillance_task",
        "seit4l with delays, weekends and behaviour; no likelihood",
    ),
    "consett": ("epidemics:load_builtin_file", "1948 Consett measles; SIR by tau-leap, with a ridge in the posterior"),
    "ebola": ("epidemics:load_builtin_file", "2014 Liberia Ebola; SEIR by tau-leap in four million people"),
    "measles": ("epidemics:load_builtin_file", "1950-1963 London measles; school terms, births and gamma noise"),
    "lynx-hare": ("epidemics:load_builtin_file", "1900-1920 pelt counts; predator-prey ODEs with an exact likelihood"),
}
BENCHMARK = {
    "gaussian_linear": ("benchmark:gaussian_linear", "10 normal means, normal prior"),
    "gaussian_linear_uniform": ("benchmark:gaussian_linear_uniform", "10 normal means, uniform prior"),
    "gaussian_mixture": ("benchmark:gaussian_mixture", "a narrow and a wide normal with one mean"),
    "two_moons": ("benchmark:two_moons", "two crescent-shaped modes"),
    "slcp": ("benchmark:slcp", "simple likelihood, four-mode posterior"),
    "slcp_distractors": ("benchmark:slcp_distractors", "slcp among 92 values of noise"),
    "bernoulli_glm": ("benchmark:bernoulli_glm", "a spiking neuron, from sufficient statistics"),
    "bernoulli_glm_raw": ("benchmark:bernoulli_glm_raw", "a spiking neuron, from its 100 spikes"),
    "sir": ("benchmark:sir", "SIR equations with binomial samples"),
    "lotka_volterra": ("benchmark:lotka_volterra", "predator-prey equations with log-normal noise"),
}
TASKS = EPIDEMICS | BENCHMARK
