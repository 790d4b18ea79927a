task: facts_written
dataset_path: json
dataset_kwargs: {data_files: {test: lmeval/facts.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: [".", ","], max_gen_toks: 10, do_sample: false}
metric_list: [{metric: exact_match}]
