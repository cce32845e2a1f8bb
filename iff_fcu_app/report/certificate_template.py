"""The certificate's Jinja template, in which `it` is the `Certificate`. A patient must be able to read it."""

TEMPLATE = """\
{% macro day(time) %}{{ time.day }} {{ time.strftime("%B %Y") }}{% endmacro -%}
{% set sites = it.sites | join(" and ") -%}
{% set never = it.standing == "never trained on" -%}
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Is my data gone? The certificate of your request</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 44rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; print-color-adjust: exact; }
h1 { font-size: 1.35rem; line-height: 1.35; margin: 0; padding: 1rem 1.2rem; color: var(--colour);
  background: var(--tint); border-left: 6px solid var(--colour); }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .3rem; }
p, ul { margin: .5rem 0; }
ul { padding-left: 1.2rem; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .25rem .8rem .25rem 0; text-align: left; vertical-align: top; font-weight: normal;
  border-bottom: 1px solid #e4e4e4; }
th { color: #555; width: 42%; }
code { font-size: .8rem; overflow-wrap: anywhere; }
.note { color: #555; font-size: .87rem; }
.yes { --colour: #0b6b43; --tint: #eaf6f0; }
.partly, .uncertain { --colour: #735600; --tint: #fcf7e6; }
.no { --colour: #a82a12; --tint: #fcefeb; }
@page { margin: 14mm; }
@media print { html { font-size: 12px; } body { font-size: 11px; margin: 0; max-width: none; } }
</style>
</head>
<body>
<h1 class="{{ it.answer }}">Is my data gone?
{% if it.standing == "not served" %}
Not yet. Your request is on record, but it has not been carried out.
{% elif it.found_a_trace %}
No. It is no longer used, but a test has found a trace of it in the model.
{% elif it.answer == "uncertain" %}
We cannot be certain. It is no longer used, but traces of it may remain in the model.
{% elif it.answer == "partly" %}
Partly. It is not in the current model, but not all files that held it are known to be deleted.
{% else %}
Yes. It is not in the current model, and this system's copies of it are deleted.
{% endif %}
</h1>
<p>Several hospitals have trained one computer model on their medical images. The images stay at each
hospital, and a central server keeps the model. This certificate is about a request to remove
{% if it.whole_sites %}all the images of {{ sites }}
{%- elif it.images %}{{ "{:,}".format(it.images) }} image{{ "s" if it.images > 1 }} held by {{ sites }}
{%- else %}images held by {{ sites }}{% endif %} from that model.</p>

<h2>The basis: {{ it.standing }}</h2>
<p>
{% if it.standing == "not served" %}
The model in use is still the one from before your request.
{% elif never %}
The records show that the model never learnt from the images. At most, they were used to test it.
{% elif it.standing == "exact" %}
The current model was made without the images. The records show that it has learnt nothing from them.
{% elif it.doubt %}
The images are no longer used, but the records cannot prove that the model has learnt nothing from them.
{% if it.copies %}Another hospital had copies of some, and may have other images of the same
people.{% endif %}
{% else %}
The model was changed so as to forget the images. That is quicker than making it anew, but nobody can prove
that nothing of them is left in it.
{% endif %}
{% if it.retrain_by %}The model is due to be made anew without them by {{ day(it.retrain_by) }}.
{% if it.retrain_by < issued.date() %}<strong>That has not been done, and is overdue.</strong>{% endif %}
{% endif %}
</p>

<h2>Dates</h2>
<table>
{% if it.reference %}<tr><th>Reference</th><td>{{ it.reference }}</td></tr>{% endif %}
<tr><th>Request received</th><td>{{ day(it.received) }}</td></tr>
<tr><th>Request carried out</th><td>{{ day(it.served) if it.served else "Not yet" }}</td></tr>
{% if it.retrain_by %}<tr><th>Retraining due by</th><td>{{ day(it.retrain_by) }}</td></tr>{% endif %}
<tr><th>Certificate issued</th><td>{{ day(issued) }}</td></tr>
</table>

<h2>What was deleted, and where</h2>
<ul>
{% if it.purged %}
<li>The central server deleted its earlier models and its logs on {{ day(it.purged) }}.
{% if not it.deployed %}The hospitals are simulated on that machine, and their working copies of the images
were deleted with those.{% endif %}
{% if it.leftovers %}<strong>Some files there may still hold the images or their influence, and must be
deleted.</strong>{% endif %}
</li>
{% else %}
<li><strong>Nothing has been deleted yet.</strong> The central server still has its earlier models, and
working copies of the images may still be stored.</li>
{% endif %}
{% for receipt in it.receipts %}
<li>{{ receipt.site }} confirmed on {{ day(receipt.time) }} that this system holds no working copy of the
images there.</li>
{% endfor %}
{% for site in it.unconfirmed if it.purged %}
<li><strong>No deletion has been confirmed by {{ site }}.</strong> Working copies may still be there.</li>
{% endfor %}
{% for export in it.exports %}
<li>A copy of an earlier model was handed out on {{ day(export.time) }}.
{% if export.recalled %}The operator confirmed on {{ day(export.recalled) }} that it is deleted.
{% else %}<strong>It has not been recalled yet.</strong>{% endif %}</li>
{% endfor %}
</ul>

<h2>What remains</h2>
<ul>
<li>The hospital's own files and medical records. This system does not change those, so ask the hospital.</li>
{% if it.standing == "approximate" %}<li>Perhaps traces in the current model, and in the records of its
training that the server keeps.</li>{% endif %}
{% if it.copies %}<li>The copies that another hospital has among its own files.</li>{% endif %}
{% if it.look_alikes %}<li><strong>When this request was carried out, the hospital also had images under a
very
similar patient number, and those were not removed.</strong> Ask the hospital whether they are yours.</li>
{% endif %}
<li>The record of this request, with the number of images{{ " and the hospital's totals" if it.whole_sites }}.
{% if it.screened %}Also coded fingerprints, by which the images are recognised and kept out of any later
training of this model. No image can be made from them.
{% else %}The images may not be recognised if somebody supplies them again.{% endif %}</li>
{% if not it.whole_sites %}<li>Any images of the same person that the request did not name, such as those
under another patient number or at another hospital. The model may have learnt from them.</li>{% endif %}
<li>Any backups, and any earlier model that somebody has copied. This system cannot reach those.</li>
{% if it.imported %}<li>The model that the training began with, which was made elsewhere.</li>{% endif %}
</ul>

<h2>What was tested</h2>
{% if tried %}
<p>On {{ day(it.audit.time) }}, these tests searched the model for traces:</p>
<ul>{% for text in tried %}<li>{{ text }}.</li>{% endfor %}</ul>
<p>
{% if it.standing != "approximate" %}The answer above rests on the records, and not on these tests.
{% elif it.found_a_trace %}<strong>They found a trace.</strong>
{% elif it.audit.verdict == "forgotten" %}The traces that they could see before were gone. That is evidence,
but not proof.
{% else %}They could not tell whether the images are forgotten.{% endif %}
{% if not it.audit_is_current %}They were not made on today's model, or not by today's rules.{% endif %}
</p>
{% else %}
<p>No test has searched the model for traces of these images.
{% if it.standing in ("exact", "never trained on") %}The answer above rests on the records.
{% elif it.served %}There were too few of them, or they could no longer be read.{% endif %}</p>
{% endif %}
<p>These were not tried:</p>
<ul>
{% for text in not_tried %}<li>{{ text }}.</li>{% endfor %}
<li>Whether an image can be rebuilt from the model, or the model made to give one away.</li>
<li>Whether facts about a person, such as age or sex, can be worked out from the model.</li>
</ul>

<h2>Earlier models</h2>
{% if it.earlier_models %}
<p>These models were in use before.
{% if never %}They never learnt from the images either.
{% else %}They may hold the images' influence. The hospitals were sent them in training, and this system does
not know who else has a copy.{% endif %}
Each is named by its fingerprint (SHA-256).</p>
<table>
{% for digest, since in it.earlier_models.items() %}
<tr><th>{{ "In use from " ~ day(since) if since else "Date not on record" }}</th>
<td><code>{{ digest }}</code></td></tr>
{% endfor %}
<tr><th><strong>The current model</strong></th><td><code>{{ it.model }}</code></td></tr>
</table>
{% endif %}

<h2>How to check this certificate</h2>
<p class="note">This page is signed by the operator of the server, and is that operator's own statement. Ask
the operator for its public key, whose fingerprint must be <code>{{ key }}</code>. Then the command
<code>iff-fcu verify THIS-FILE.html --key public-key.pem</code> shows whether the page has been changed.
{% if it.upgraded %}The server's records have been protected against changes only since
{{ day(it.upgraded) }}, which is after this request was carried out.{% endif %}
It was made by iff-fcu {{ version }}, from a record whose last entry has the fingerprint
<code>{{ it.last_link }}</code>.</p>
</body>
</html>
"""
