// How probabilities and tokens are written.

/** The bands of probability by which tokens are shaded. `from` is a band's lowest probability. */
export const BANDS = [
  { from: 0.9, name: "≥ 90%" },
  { from: 0.6, name: "60–90%" },
  { from: 0.3, name: "30–60%" },
  { from: 0.1, name: "10–30%" },
  { from: 0, name: "< 10%" },
];

export const bandOf = (logprob) => BANDS.findIndex(({ from }) => Math.exp(logprob) >= from);

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(2)}%`;
}

const MARKS = { " ": "␣", "\n": "↵", "\t": "⇥" };

/** Returns a label with its white space and invisible characters spelled out. */
export function visible(label) {
  return label.replace(/[\p{Z}\p{C}]/gu, (mark) => MARKS[mark] ?? `\\u{${mark.codePointAt(0).toString(16)}}`);
}
