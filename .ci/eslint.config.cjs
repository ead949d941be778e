// .ci/run installs ESLint outside the clone, and NODE_PATH leads there.
const { configs } = require("@eslint/js");

module.exports = [
  configs.recommended,
  // TypeScript knows the browser's names, and finds the undefined ones.
  { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } },
  { files: ["src/pictures/stacks/flame.js", "tests/fixtures/*.js"], languageOptions: { sourceType: "script" } },
];
