// Rounds a normalised number to a float's code.
module dot_round_float #(
    parameter EXP = 9,
    parameter DIGITS = 32,
    parameter OFFSET = 0,    // with it, the exponent is the float's field
    parameter FIELD = 10,    // bits that hold any such field, with its sign
    parameter INFINITE = 0,  // unless 0: from this field on, the number counts as Inf
    parameter OUT_EXP = 8,
    parameter MAN = 23,
    parameter SUBNORMALS = "gradual",  // or "flush", or "none"
    parameter SPECIALS = "ieee",       // or "nan", "fnuz" or "finite"
    parameter MODE = "nearest_even",
    parameter SATURATES = 0
) (
    input  wire [EXP+DIGITS+3:0] number,
    output wire [OUT_EXP+MAN:0]  code
);
  localparam SIZE = OUT_EXP + MAN;
  localparam KEPT = MAN + 3;  // the leading one, the fraction, and the guard and sticky bits
  localparam [SIZE-1:0] ONES = {SIZE{1'b1}};
  localparam [SIZE-1:0] INF = ONES << MAN;
  localparam [SIZE-1:0] LARGEST = SPECIALS == "ieee" ? INF - 1 : ONES - (SPECIALS == "nan");
  // A format with no NaN gives its highest code instead.
  localparam [SIZE-1:0] NAN = SPECIALS == "fnuz" ? {SIZE{1'b0}} : ONES;

  wire              nan, infinite, zero, sign;
  wire [EXP-1:0]    exponent;
  wire [DIGITS-1:0] significand;
  assign {nan, infinite, zero, sign, exponent, significand} = number;

  wire signed [FIELD-1:0] field = exponent + OFFSET;
  wire [DIGITS+KEPT-1:0]  padded = {significand, {KEPT{1'b0}}};
  wire                    subnormal = SUBNORMALS == "gradual" && field < 1;
  wire [FIELD-1:0]        distance = subnormal ? 1 - field : 0;
  wire [KEPT-1:0]         kept;
  dot_shift_sticky #(.WIDTH(KEPT), .DISTANCE(FIELD)) denormalise (
      .value({padded[DIGITS+1+:KEPT-1], |padded[DIGITS:0]}), .distance(distance), .shifted(kept)
  );

  // A carry out of the fraction goes into the field, which has no limits yet.
  wire [MAN:0]         fraction = kept[2+:MAN+1] & ~(1'b1 << MAN);
  wire [FIELD+MAN-1:0] cut = (subnormal ? 1'b0 : $unsigned(field) << MAN) | fraction;
  wire                 up;
  dot_round_up #(.MODE(MODE)) decide (
      .sign(sign), .odd(cut[0]), .guard(kept[1]), .sticky(kept[0]), .up(up)
  );
  wire [FIELD+MAN-1:0] rounded = cut + up;

  wire is_inf = infinite || (INFINITE != 0 && !zero && field >= INFINITE);
  wire too_small = rounded[FIELD+MAN-1] || ~|(SUBNORMALS == "flush" ? rounded >> MAN : rounded);
  wire vanishes = !is_inf && (zero || too_small);
  wire overflows = is_inf || rounded > LARGEST;
  wire inward = MODE == "toward_zero" || MODE == "odd" || (sign ? MODE == "up" : MODE == "down");
  wire stays_finite = SATURATES || (inward && !is_inf);
  wire gives_nan = nan || (overflows && !vanishes && !stays_finite && SPECIALS != "ieee");

  // The sign passes through no multiplexer. If every bit did, Yosys would take minutes to ask
  // whether two lanes of a wide unit can share a shifter.
  assign code[SIZE] = SPECIALS == "fnuz" ? gives_nan || (sign && !vanishes) : sign && !gives_nan;
  assign code[SIZE-1:0] = gives_nan    ? NAN :
                          vanishes     ? {SIZE{1'b0}} :
                          !overflows   ? rounded[SIZE-1:0] :
                          stays_finite ? LARGEST : INF;
endmodule
