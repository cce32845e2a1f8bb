"""The report's Jinja template, which `page.write_report` fills in.

It is a Python string, since a Flower bundle holds no HTML file. It reaches names in `audit/wording.py` and
`report/terminal.py` by text, so a rename there must be repeated here.
"""

TEMPLATE = """\
{% macro utc_time(time) %}{{ time.strftime("%Y-%m-%d %H:%M") }} UTC{% endmacro %}
{% macro with_code(text) %}
{%- for piece in text.split("`") %}{% if loop.index is even %}<code>{{ piece }}</code>{% else %}{{ piece }}
{%- endif %}{% endfor %}{% endmacro %}
{% macro plot(key, text) %}
{% if key in plots %}<img id="{{ key }}" src="{{ plots[key] }}" alt="{{ text }}">{% endif %}
{% endmacro %}
{% macro heatmap_tables(heatmaps) %}
{% for heatmap in heatmaps %}
<table class="grid">
<thead><tr><th>Site</th>{% for label in heatmap.classes %}<th>{{ label }}</th>{% endfor %}</tr></thead>
{% for site, cells in heatmap.rows.items() %}
<tr><th>{{ site }}</th>
{% for cell in cells %}
<td style="background: rgba({{ '213, 94, 0' if cell.shade < 0 else '0, 114, 178' }},
  {{ '%.2f' % (0.45 * [cell.shade | abs, 1] | min) }})">{{ cell.text }}</td>
{% endfor %}
</tr>
{% endfor %}
</table>
{% endfor %}
{% endmacro %}
{% macro check_table(primary) %}
<table>
<thead><tr><th>Check</th><th>{{ before }}</th><th>Unlearned</th><th>Band</th><th>Margin</th><th>Images</th>
<th>Verdict</th></tr></thead>
{% for check in audit.checks if check.primary == primary %}
{% if loop.changed(check.state) %}
<tr class="state"><th colspan="7">{{ wording.STATES[check.state] }}</th></tr>
{% endif %}
<tr><th>{{ wording.title(check) }}</th>
{% for cell in terminal.check_cells(check) %}<td>{{ cell }}</td>{% endfor %}
<td class="word {{ check.verdict }}">{{ wording.verdict_word(check) }}</td></tr>
{% endfor %}
</table>
{% endmacro %}
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ "Removal of " ~ record.site if record else "Run " ~ name }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 54rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; print-color-adjust: exact; }
h1 { font-size: 1.6rem; margin: 0; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
p, ul { margin: .5rem 0; }
ul { padding-left: 1.2rem; }
img { display: block; width: 100%; margin: .8rem 0; }
table { border-collapse: collapse; width: 100%; margin: .8rem 0; font-size: .87rem;
  font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid #e4e4e4; font-weight: normal; }
th:first-child, .text td, .text th { text-align: left; vertical-align: top; }
thead th, .state th { font-weight: 600; border-color: #999; }
.state th { color: #555; padding-top: .6rem; }
.text td, .grid th { overflow-wrap: anywhere; }
.text tbody th { white-space: nowrap; color: #555; }
.grid { table-layout: fixed; }
.grid th, .grid td { padding-inline: .3rem; }
.grid th:first-child { width: 8rem; }
.sheet { font-size: .8rem; }
.sheet th, .sheet td { padding-inline: .3rem; }
.note { color: #555; font-size: .87rem; }
.forgotten { --colour: #0b6b43; --tint: #eaf6f0; }
.inconclusive { --colour: #735600; --tint: #fcf7e6; }
.residue, .damaged, .diverged { --colour: #a82a12; --tint: #fcefeb; }
.word { color: var(--colour); font-weight: 600; }
#verdict, #losses { border-left: 6px solid var(--colour); background: var(--tint);
  padding: .8rem 1.1rem; margin: 1rem 0; }
#verdict h2, #losses h2 { margin: 0; font-size: 1.35rem; color: var(--colour); }
@page { margin: 16mm; }
@media screen and (max-width: 44rem) { table { display: block; overflow-x: auto; } }
@media print {
  html { font-size: 13px; }
  body { font-size: 12.5px; margin: 0; max-width: none; }
  h2, h3, .state, .note:has(+ img), .note:has(+ table) { break-after: avoid; }
  img, tr, .grid, #verdict { break-inside: avoid; }
}
</style>
</head>
<body>
<h1>{{ "Removal of " ~ record.site if record else "Run " ~ name }}</h1>
<p class="note">Run {{ name }}
{%- if audit %}, audited on {{ utc_time(audit.time) }} with {{ audit.retrains or "no" }} retrained
model{{ "" if audit.retrains == 1 else "s" }}, by version {{ audit.rules }} of the rules{% endif %}.
Made by iff-fcu {{ version }}.</p>

{% if summary.warning %}<p class="word residue">{{ with_code(summary.warning) }}</p>{% endif %}
{% if audit and wording.rules_warning(audit) %}
<p class="word residue">{{ with_code(wording.rules_warning(audit)) }}</p>
{% endif %}
{% if summary.losses %}
<section id="losses" class="damaged">
<h2>{{ terminal.loss_heading(summary) }}</h2>
<ul>{% for line in terminal.loss_lines(summary.losses) %}<li>{{ line }}</li>{% endfor %}</ul>
<p class="note">These figures are on the test images, and are no part of the verdict on forgetting.
Until a purge, <code>iff-fcu evaluate</code> gives their intervals.</p>
</section>
{% endif %}
{% for line in terminal.things_to_do(summary) %}<p><strong>{{ with_code(line) }}</strong></p>{% endfor %}
{% if record %}
{% set basis = summary.rows[-1].basis %}
<p id="basis"><strong>Basis: {{ basis }}.</strong> {{ wording.BASES[basis] }}</p>
{% endif %}
<section id="verdict" class="{{ audit.verdict if audit else 'inconclusive' }}">
{% if audit %}
<h2>Verdict: {{ audit.verdict }}</h2>
<p><strong>{{ wording.headline(audit, record.site) }}</strong></p>
<ul>{% for reason in audit.reasons %}<li>{{ reason }}</li>{% endfor %}</ul>
{% if next_step %}<p><strong>{{ with_code(next_step) }}</strong></p>{% endif %}
{% elif record %}
<h2>No verdict</h2>
<p>The removal has not been audited. <code>iff-fcu audit</code> does that.</p>
{% else %}
<h2>No verdict</h2>
<p>No site has been removed from this run.</p>
{% endif %}
{% for last in summary.requests[-1:] if not last.finished and last.site != summary.forgotten %}
<p><strong>A request for {{ last.site }} has not been served.</strong></p>
{% endfor %}
</section>
{% if audit and audit.limits %}
<h3>What this audit cannot tell</h3>
<ul>{% for limit in audit.limits %}<li>{{ with_code(limit) }}</li>{% endfor %}</ul>
{% endif %}

{% if audit and "deciding" in plots %}
<h2>The checks that decide</h2>
<p class="note">{{ before }} is the model before the removal. Retrains are models that never saw the site.
{% if audit.basis != "exact" %}
A check of forgetting fails if the unlearned model is outside the band. It passes if {{ before }} is outside
and the unlearned model is safely within the margin.
{% endif %}
{{ summary.headline }} fails only against two or more retrains, or on a collapse. Values are in percent or z
scores, and the
site rounds its counts down.</p>
{{ plot("deciding", "The deciding checks. The table below has their values.") }}
{{ check_table(true) }}
{% endif %}
{% if audit and "describing" in plots %}
<h2>The checks that describe</h2>
<p class="note">These cannot give a verdict, and among so many some will fail by chance.
{% if audit.basis != "exact" %}A trace in the most exposed images, Error^f or the divergence does block a
pass.{% endif %}</p>
{{ plot("describing", "The describing checks. The table below has their values.") }}
{{ check_table(false) }}
{% endif %}

{% if "effects" in plots %}
<h2>Who is affected</h2>
<p class="note">{{ summary.score_name or "Accuracy" }} on test images, after the removal minus before it. A
site or a class with under
{{ min_count }} test images is left out. Changes on few images are mostly chance.</p>
{{ plot("effects", "The change in the score at each site and in each class.") }}
{{ heatmap_tables(change_heatmaps) }}
{% endif %}

{% for section in comparisons %}
<h2>{{ "Sweep over " ~ section.varied | join(", ") if section.varied else "Methods side by side" }}
{%- if not section.varied and section.name != "compare" %}: {{ section.name }}{% endif %}</h2>
<p class="note">The files of this table are tables/{{ section.name }}.csv, .md, .tex and .json.</p>
{% if section.table %}
<p class="note">These models were trials, and none of them became the current model.
{% if section.plot %}A dashed line marks the retrains' mean.{% endif %}</p>
{% if section.plot %}
{% set description = "Forgetting, utility and cost. The table has the values." %}
<img id="{{ section.name }}" src="{{ section.plot }}" alt="{{ description }}">
{% endif %}
{% for piece in section.table.pieces(most_columns) %}
{% set has_verdict = loop.last %}
<table class="sheet">
<thead><tr>{% for title in piece.header %}<th>{{ title }}</th>{% endfor %}</tr></thead>
{% for cells in piece.rows %}
<tr><th>{{ cells[0] }}</th>{% for cell in cells[1:-1] %}<td>{{ cell }}</td>{% endfor %}
<td{% if has_verdict %} class="word {{ cells[-1].replace(',', '') }}"{% endif %}>{{ cells[-1] }}</td></tr>
{% endfor %}
</table>
{% endfor %}
<ul class="note">{% for note in section.table.notes %}<li>{{ note }}</li>{% endfor %}</ul>
{% else %}
<p class="note">The scores are hidden, since some rest on under {{ min_count }} images.</p>
{% endif %}
{% endfor %}

{% if summary.rows %}
<h2>Scores and cost</h2>
{% if show_scores %}
<table>
<thead><tr><th>Model</th>
{% for title in terminal.columns(summary).values() %}<th>{{ title }}</th>{% endfor %}</tr></thead>
{% for row in summary.rows %}
<tr><th>{{ row.model }}</th>{% for cell in terminal.score_cells(summary, row) %}
<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% if summary.score_name %}<p class="note">Each error is 100 minus the {{ summary.headline }}.</p>{% endif %}
{% else %}
<p class="note">The scores are hidden, since some rest on under {{ min_count }} images.</p>
{% endif %}
{{ plot("cost", "The seconds that the removal took, beside those of training.") }}
{% endif %}
{% if score_heatmaps %}
<h2>{{ summary.headline }} by site and class</h2>
<p class="note">The current model, on the test images. A class with under {{ min_count }} of them at a site is
left out.</p>
{{ heatmap_tables(score_heatmaps) }}
{% endif %}
{% if "curves" in plots %}
<h2>Training and recovery</h2>
{% for line in terminal.absences(summary) %}<p>{{ line }}</p>{% endfor %}
{{ plot("curves", "The loss and the validation score in each round.") }}
{% endif %}

<h2>Sites by classes</h2>
<p class="note">Images that have each class, rounded to the nearest {{ min_count }}. Smaller counts are
hidden.
{% if heatmaps_truncated %}Only the largest sites and classes are shown.{% endif %}</p>
{{ heatmap_tables(count_heatmaps) }}

{% if record %}
<h2>The record</h2>
<table class="text" id="record"><tbody>
<tr><th>Site</th><td>{{ record.site }}</td></tr>
{% if record.classes %}<tr><th>Images</th><td>That is {{ record.described }}.</td></tr>
{% elif record.part %}<tr><th>Part</th><td>{{ record.described }}. No other image leaves.</td></tr>{% endif %}
<tr><th>Reference</th><td>{{ record.reference or "None given" }}</td></tr>
<tr><th>Method</th><td>{{ record.method }}
{%- if record.choice %}, chosen by auto. {{ record.choice }}{% endif %}</td></tr>
<tr><th>Received</th><td>{{ utc_time(record.received) }}</td></tr>
<tr><th>Served</th><td>{{ utc_time(record.served) }}
{%- if record.collapse %}, as the operator insisted. {{ record.collapse }}{% endif %}</td></tr>
<tr><th>Purged</th><td>{{ utc_time(record.purged) if record.purged else "Not yet" }}
{%- if summary.shown.unconfirmed %}, but not confirmed by {{ summary.shown.unconfirmed | join(", ") }}
{%- endif %}</td></tr>
<tr><th>SHA-256 before</th><td><code>{{ record.model_before }}</code></td></tr>
<tr><th>SHA-256 after</th><td><code>{{ record.model_after }}</code></td></tr>
{% for further in summary.further if further.finished and further.after == record.site %}
<tr><th>Trained further</th><td>To round {{ further.to_round }}
{%- if further.joined %}. Joined: {{ further.joined | join(", ") }}{% endif %}</td></tr>
{% endfor %}
{% if record.changed %}<tr><th>Changed data</th><td>{{ record.changed | join(", ") }}</td></tr>{% endif %}
{% for earlier in record.earlier_audits %}
<tr><th>Earlier audit</th><td>{{ utc_time(earlier.time) }}: {{ earlier.verdict }}.
Retrains: {{ earlier.retrains }}. Further rounds: {{ earlier.rounds }}.
Rules: version {{ earlier.rules }}.</td></tr>
{% endfor %}
</tbody></table>
{% endif %}
{% if summary.requests | length > (1 if record else 0) %}
<h3>All requests</h3>
<table class="text">
<thead><tr><th>No.</th><th>Received</th><th>Site</th><th>Method</th><th>State</th><th>Basis</th>
<th>Verdict</th></tr></thead>
{% for request in summary.requests %}
<tr><td>{{ request.number }}</td><td>{{ utc_time(request.received) }}</td><td>{{ request.site }}</td>
<td>{{ request.method }}</td>
<td>{{ request.state }}</td><td>{{ request.basis }}</td><td>{{ terminal.verdict_of(request) }}</td></tr>
{% endfor %}
</table>
{% endif %}

{% if audit and audit.checks %}
<h2>What the checks mean</h2>
<table class="text"><tbody>
{% for check in audit.checks | unique(attribute="name") %}
<tr><th>{{ wording.plain_title(check) }}</th><td>{{ wording.meaning(check, task) }}</td></tr>
{% endfor %}
<tr><th>Band</th><td>Where a model that never saw the site could fall by chance. The deciding checks' bands
are set so that, together, they fail at most about one such model in twenty.</td></tr>
<tr><th>Margin</th><td>How near to such a model the result must be to pass,
however wide the band is.</td></tr>
</tbody></table>
{% endif %}
</body>
</html>
"""
