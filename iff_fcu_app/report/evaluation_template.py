"""The Jinja template of an evaluation's page, in which `it` is the `Evaluation`."""

TEMPLATE = """\
{% macro changed(row, before, name) %}
{% set low, high = row.changes.get(name, (0, 0)) %}
{% set is_worse = low > 0 if name in ("ece", "brier") else high < 0 %}
<span class="{{ 'worse' if is_worse else 'note' }}">{{ change(row, before, name) }}</span>
{% endmacro %}
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Evaluation of {{ name }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 54rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; margin: 0; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; break-after: avoid; }
img { display: block; width: 100%; margin: .8rem 0; }
table { border-collapse: collapse; width: 100%; margin: .8rem 0; font-size: .87rem;
  font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .5rem; text-align: right; vertical-align: top; border-bottom: 1px solid #e4e4e4;
  font-weight: normal; }
th:first-child { text-align: left; overflow-wrap: anywhere; }
thead th { font-weight: 600; border-color: #999; }
code { overflow-wrap: anywhere; }
.note { color: #555; font-size: .87rem; }
.worse { color: #a82a12; font-weight: 600; }
@media screen and (max-width: 44rem) { table { display: block; overflow-x: auto; } }
</style>
</head>
<body>
<h1>Evaluation of {{ name }}</h1>
<p class="note">The current model, on {{ "{:,}".format(it.images) }} images of
{{ "{:,}".format(it.patients) }}
patients from {{ table or "the sites' test images" }}. Made on {{ time.strftime("%Y-%m-%d") }} by iff-fcu
{{ version }}. The model's SHA-256 is <code>{{ it.model }}</code>.</p>
{% for warning in it.warnings %}<p class="worse">{{ warning }}</p>{% endfor %}
{% if it.images < min_count %}
<p>The scores are hidden, since they rest on under {{ min_count }} images.</p>
{% else %}
<table>
<thead><tr><th>Score</th><th>Current model</th>
{% if it.before %}<th>Before request {{ it.request }}</th><th>Change</th>{% endif %}</tr></thead>
{% for score, title in it.of_all.items() %}
<tr><th>{{ title }}</th><td>{{ cell(it, score) }}</td>
{% if it.before %}<td>{{ cell(it.before, score) }}</td><td>{{ changed(it, it.before, score) }}</td>{% endif %}
</tr>
{% endfor %}
</table>
<p class="note">Scores are in percent, with 95% intervals that resample patients. In a row with several
classes,
they are the classes' means.
{% if not it.titles %}AUROC, sensitivity and specificity are of one class against all others. The calibration
error and the Brier score are best at 0.
{% endif %}
{% if it.before %}Both models are scored on the same images. A change is red if its whole interval is for the
worse, and among many rows some are so by chance.{% endif %}</p>

{% if roc %}
<h2>ROC curves</h2>
<p class="note">Each title has the class's AUROC. The dot marks the model's own answers, which are
{{ "the findings with a probability of 50% or more" if it.titles else "its most probable classes" }}.</p>
<img id="roc" src="{{ roc }}" alt="The ROC curve of each class. The table of classes has their areas.">
{% endif %}
{% if reliability %}
<h2>Reliability</h2>
<p class="note">A model whose probabilities can be trusted lies on the diagonal. Below it, the model is too
sure of itself.</p>
<img id="reliability" src="{{ reliability }}" alt="The accuracy against the probability of the answers.">
{% endif %}

{% for section in sections %}
<h2>By {{ section.kind | lower }}</h2>
<table>
<thead><tr><th>{{ section.kind }}</th><th>Images</th><th>Patients</th>
{% for title in section.columns %}<th>{{ title }}</th>{% endfor %}</tr></thead>
{% for title, row in section.rows.items() %}
<tr><th>{{ title }}</th>
{% if row.images < min_count %}
<td colspan="5" class="note">Under {{ min_count }} images</td>
{% else %}
<td>{{ "{:,}".format(row.images) }}</td><td>{{ "{:,}".format(row.patients) }}</td>
{% for score, figures, before in section.cells(title) %}
{% if figures.images < min_count %}<td class="note">Under {{ min_count }} images</td>{% else %}
<td>{{ cell(figures, score) }}{% if before %}<br>{{ changed(figures, before, score) }}{% endif %}</td>
{% endif %}
{% endfor %}
{% endif %}
</tr>
{% endfor %}
</table>
{% if section.before and loop.first %}
<p class="note">Below each score is its change since the model before the request.</p>
{% endif %}
{% endfor %}
{% endif %}
</body>
</html>
"""
