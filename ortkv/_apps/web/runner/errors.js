/** Bad input or usage. The message names the cause and what to do. */
export class BundleError extends Error {
  name = "BundleError";
}

/** These inputs break an assumption that the cache rests on. `Session.whole` can answer them. */
export class GuardError extends BundleError {
  name = "GuardError";
}
